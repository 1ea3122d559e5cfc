"""`equidyn train -m`: from a grid of values to jobs, which run here or under SLURM."""

from equidyn.sweep._grid import read_grid as read_grid
from equidyn.sweep._job import DIVERGED as DIVERGED
from equidyn.sweep._job import FINISHED as FINISHED
from equidyn.sweep._job import TICKETS as TICKETS
from equidyn.sweep._job import compose_runs as compose_runs
from equidyn.sweep._job import plan_jobs as plan_jobs
from equidyn.sweep._job import read_launcher as read_launcher
from equidyn.sweep._sweeper import sweep as sweep
