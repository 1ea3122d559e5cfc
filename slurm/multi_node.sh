#!/usr/bin/env bash
# Submit one run on NODES nodes, with TASKS processes on each: by default one for each GPU.
#   NODES=2 GPUS=4 slurm/multi_node.sh experiment=turbulence scale=paper run_dir=runs/large
set -euo pipefail
source "$(dirname "$0")/site.sh"
: "${NODES:=1}" "${TASKS:=$((GPUS > 0 ? GPUS : 1))}"

run=(train trainer.num_nodes="$NODES" trainer.devices="$TASKS" "$@")
config=$("$PYTHON" -m equidyn "${run[@]}" --print-config) # a mistyped key should not wait in the queue
trainer() { sed -n "/^trainer:/,/^[^ ]/s/^  $1: *//p" <<<"$config"; }
refuse() { echo "error: $1" >&2; exit 2; }
devices=$(trainer devices)
[ "$(trainer num_nodes)" = "$NODES" ] || refuse "trainer.num_nodes follows from NODES. Set that."
if [[ $devices =~ ^[0-9]+$ ]]; then
  ((TASKS == 1 || TASKS == devices)) || refuse "trainer.devices follows from TASKS. Set that."
  [ "$(trainer accelerator)" = cpu ] || ((GPUS == 0 || devices <= GPUS)) ||
    refuse "$devices processes on a node need as many GPUs, and GPUS is $GPUS. Raise it."
fi
submit --job-name=equidyn-train --nodes="$NODES" --ntasks-per-node="$TASKS" \
  --requeue --signal="USR1@$WARNING" -- "${run[@]}"
