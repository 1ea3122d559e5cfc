"""Sweeps (`equidyn train -m`): a grid of overrides becomes jobs, which a launcher runs here or on SLURM.

| Module | Holds |
|---|---|
| `_sweeper` | `sweep`, the order of work. Start reading there. |
| `_request` | Reading the arguments and the sweep file. |
| `_grid` | From those to each run's config. |
| `_search`, `_space`, `_study` | With Optuna: the order of work, the searched keys, and the trials' record. |
| `_job` | A job's folder, files, state and process. |
| `_launching` | Checking jobs, and handing them to a launcher. |
| `_local`, `_slurm` | The two launchers. |
| `_measuring` | `equidyn measure` on a folder of runs. |
"""

from equidyn.sweep._grid import compose_runs as compose_runs
from equidyn.sweep._grid import read_grid as read_grid
from equidyn.sweep._job import job_files as job_files
from equidyn.sweep._job import plan_jobs as plan_jobs
from equidyn.sweep._launching import read_launcher as read_launcher
from equidyn.sweep._measuring import measure_runs as measure_runs
from equidyn.sweep._measuring import runs_below as runs_below
from equidyn.sweep._sweeper import sweep as sweep
