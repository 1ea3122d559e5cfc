#!/usr/bin/env bash
# Submit a sweep as a job array. Run it again to resume what has not finished, or to see how far it is.
#   slurm/array.sh experiment=smoke model=cnn,group seed=0,1,2
set -euo pipefail
source "$(dirname "$0")/site.sh"

settings=(partition="$PARTITION" account="$ACCOUNT" qos="$QOS" timeout_min="$MINUTES" signal_delay_s="$WARNING")
settings+=(cpus_per_task="$CPUS" mem_gb="$MEMORY_GB" wait=false)
[ "$GPUS" -eq 0 ] || settings+=(gpus_per_node="$GPUS")
exec "$PYTHON" -m equidyn train -m hydra/launcher=submitit_slurm "${settings[@]/#/hydra.launcher.}" "$@"
