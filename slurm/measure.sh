#!/usr/bin/env bash
# Submit a job that measures a checkpoint, or all of a run's or a sweep's.
#   slurm/measure.sh ckpt_path=runs/large batch_size=1
set -euo pipefail
source "$(dirname "$0")/site.sh"

# Measuring one run does not resume, so a requeued one would record its first checkpoints twice.
submit --job-name=equidyn-measure --nodes=1 --ntasks=1 --no-requeue -- measure "$@"
