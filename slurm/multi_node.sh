#!/usr/bin/env bash
# Submit one run on NODES nodes, with TASKS processes on each: by default one for each GPU.
#   NODES=2 GPUS=4 slurm/multi_node.sh experiment=turbulence scale=paper run_dir=runs/large
set -euo pipefail
source "$(dirname "$0")/site.sh"
: "${NODES:=1}" "${TASKS:=$((GPUS > 0 ? GPUS : 1))}"

run=(train trainer.num_nodes="$NODES" trainer.devices="$TASKS" "$@")
"$PYTHON" -m equidyn "${run[@]}" --print-config >/dev/null # a mistyped key should not wait in the queue
submit --job-name=equidyn-train --nodes="$NODES" --ntasks-per-node="$TASKS" \
  --requeue --signal="USR1@$WARNING" -- "${run[@]}"
