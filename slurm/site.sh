# Your cluster's settings, which the other scripts here read. Edit them, or set them for one command:
#   PARTITION=gpu GPUS=1 slurm/array.sh ...
: "${PARTITION:=}"     # empty: the cluster's default
: "${ACCOUNT:=}"
: "${QOS:=}"
: "${MINUTES:=240}"    # for one attempt; a run that needs longer saves and is requeued
: "${WARNING:=120}"    # seconds before that limit at which it is told to save
: "${CPUS:=2}"         # for each process; also its number of threads
: "${MEMORY_GB:=8}"    # for each node
: "${GPUS:=0}"         # for each node
: "${PYTHON:=python3}" # one that has equidyn, such as /path/to/.venv/bin/python

# Jobs inherit this shell's environment, so load modules here.
# module load cuda

sbatch_options=(--time="$MINUTES" --cpus-per-task="$CPUS" --mem="${MEMORY_GB}G" --open-mode=append)
[ -z "$PARTITION" ] || sbatch_options+=(--partition="$PARTITION")
[ -z "$ACCOUNT" ] || sbatch_options+=(--account="$ACCOUNT")
[ -z "$QOS" ] || sbatch_options+=(--qos="$QOS")
[ "$GPUS" -eq 0 ] || sbatch_options+=(--gpus-per-node="$GPUS")

# submit SBATCH_OPTION... -- ARGUMENT...: a job that runs `equidyn ARGUMENT...` in each of its tasks.
submit() {
  local options=()
  while [ "$1" != -- ]; do options+=("$1"); shift; done
  shift
  printf '#!/bin/sh\nexec srun "$@"\n' |
    sbatch "${sbatch_options[@]}" "${options[@]}" /dev/stdin --cpus-per-task="$CPUS" "$PYTHON" -m equidyn "$@"
}
