"""Which of a run's processes this is, and which others it must start."""

import os
from dataclasses import dataclass

from lightning.fabric.plugins.environments import SLURMEnvironment

from equidyn.errors import InputError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Seat:
    """`starts_others`: those of its own node. Without a `port`, nobody has been told yet where to meet."""

    node: int = 0
    local_rank: int = 0
    starts_others: bool = False
    address: str = LOOPBACK
    port: int | None = None


def find_seat(devices: int, nodes: int) -> Seat:
    """From the variables of torchrun or srun. A run on one device ignores them all."""
    env, size = os.environ, devices * nodes
    if size == 1:
        return Seat()
    wanted = f"trainer.devices x trainer.num_nodes is {devices} x {nodes}"
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        node, local_rank = divmod(int(env["RANK"]), devices)
        if int(env["WORLD_SIZE"]) != size or int(env["LOCAL_RANK"]) != local_rank:
            raise InputError(
                f"{env['WORLD_SIZE']} processes were launched, and {wanted}. Launch one for each device."
            )
        return Seat(node, local_rank, False, env["MASTER_ADDR"], int(env["MASTER_PORT"]))

    # SLURM_NTASKS is set in a batch script too, where only one process runs.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == nodes == 1:
        return Seat(starts_others=True)
    used = int(env.get("SLURM_STEP_NUM_NODES", 1))
    is_even = env.get("SLURM_STEP_TASKS_PER_NODE", "").count(",") == 0
    if tasks not in (size, nodes) or used != nodes or not is_even:
        raise InputError(
            f"{wanted}, and {tasks} process(es) run on {used} node(s). "
            f"Start it with: srun --nodes={nodes} --ntasks-per-node={devices} ..."
        )
    first = LOOPBACK if nodes == 1 else SLURMEnvironment.resolve_root_node_address(env["SLURM_STEP_NODELIST"])
    # Below the ports that Linux hands out, and apart from those of other jobs and steps on the node.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 101 + int(env.get("SLURM_STEP_ID", 0))) % 15000
    return Seat(
        int(env["SLURM_NODEID"]),
        int(env["SLURM_LOCALID"]),
        tasks < size,
        env.get("MASTER_ADDR", first),
        int(env.get("MASTER_PORT", port)),
    )
