#!/usr/bin/env bash
# Run a command beside a one-node SLURM of its own, and stop that SLURM afterwards.
#   scripts/local_slurm.sh .venv/bin/python scripts/check_slurm.py
#   scripts/local_slurm.sh bash
# It needs Debian's slurm-wlm and munge. It listens on loopback, with a key, a socket and a state folder of
# its own, so it never touches a cluster that the machine belongs to.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }
PATH=$PATH:/usr/sbin
for program in mungekey munged slurmctld slurmd sbatch; do
  command -v $program >/dev/null || { echo "$program is missing: apt-get install slurm-wlm munge" >&2; exit 2; }
done
unset "${!SLURM_@}" "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}"

state=$(mktemp -d)
chmod 755 "$state" # munged insists
export SLURM_CONF=$state/slurm.conf
daemons=()
stop() {
  if [ ${#daemons[@]} -eq 3 ]; then
    timeout 10 scancel --user="$(id -u)" || true
    for _ in $(seq 40); do [ -n "$(timeout 10 squeue --noheader)" ] || break; sleep 1; done
  fi
  for ((i = ${#daemons[@]} - 1; i >= 0; i--)); do
    kill "${daemons[i]}" 2>/dev/null && wait "${daemons[i]}" || true
  done
  rm -rf "$state"
}
trap stop EXIT

host=$(hostname -s)
read -r address controller_port node_port < <(python3 -c '
import socket, sys
address = socket.gethostbyname(socket.gethostname())  # SLURM listens there, whatever its config says
if not address.startswith("127."):
    sys.exit(f"The name of this host resolves to {address}. Give it a loopback address in /etc/hosts.")
print(address, *(server.getsockname()[1] for server in [socket.create_server((address, 0)) for _ in "12"]))')
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$host($address)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MinJobAge=3600
NodeName=$host NodeAddr=$address CPUs=2 RealMemory=16384
PartitionName=local Nodes=$host Default=YES MaxTime=INFINITE State=UP
CONF

# In sessions of their own, Ctrl-C leaves the daemons to `stop`.
start() {
  setsid "$@" >"$state/$1.log" 2>&1 </dev/null &
  daemons+=($!)
}
await() {
  for _ in $(seq 120); do "$@" 2>/dev/null && return; sleep 0.5; done
  echo "SLURM did not start:" >&2
  tail "$state"/*.log >&2
  exit 1
}
is_idle() { [ "$(sinfo --noheader --format=%T)" = idle ]; }

mkdir "$state/controller" "$state/node"
mungekey --create --keyfile="$state/munge.key"
start munged --foreground --key-file="$state/munge.key" --socket="$state/munge.socket" \
  --pid-file="$state/munged.pid" --seed-file="$state/munged.seed"
await test -S "$state/munge.socket"
start slurmctld -D
start slurmd -D
await is_idle
"$@"
