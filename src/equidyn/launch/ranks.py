"""The processes of a run: finding this one's rank, starting the others, and ending all if one fails."""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities.data import suggested_max_num_workers
from lightning.pytorch.utilities import rank_zero_only

from equidyn.errors import InputError, MeasurementError
from equidyn.launch.signals import Interrupted

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(hours=2)  # for a rank that is slow; one that has gone is noticed at once
_STUCK_TIMEOUT = 30  # seconds that a rank has to notice by itself that another has gone
_SHUTDOWN_TIMEOUT = 120  # seconds for rank 0 to mark the run and requeue
_rendezvous_count = itertools.count()


class SharedFailure(MeasurementError):
    """A failure that every rank raises by itself, so that none has to tell the others."""


class PeerFailed(SharedFailure):
    """Another process of the run has failed or gone."""


class AlreadyFinished(Exception):
    """There is nothing left to do for the run whose folder is the argument."""


@dataclass(frozen=True)
class Devices:
    """What a run trains on: one process for each of the `local` devices, on each of so many `nodes`."""

    local: tuple[torch.device, ...]
    nodes: int = 1

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return len(self.local) * self.nodes


@dataclass(frozen=True)
class RankInfo:
    """Which of a run's processes this is, and the address of their rendezvous.

    Attributes:
        starts_others: Whether it has to start the other processes of its own node.
        port: None if no launcher has named one. Rank 0 then takes any that is free.
    """

    node: int = 0
    local_rank: int = 0
    starts_others: bool = False
    address: str = LOOPBACK
    port: int | None = None


def find_rank(devices: int, nodes: int) -> RankInfo:
    """This process's rank, from the variables of torchrun or srun. A run on one device ignores them all."""
    env, size = os.environ, devices * nodes
    if size == 1:
        return RankInfo()
    wanted = f"trainer.devices x trainer.num_nodes is {devices} x {nodes}"
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        node, local_rank = divmod(int(env["RANK"]), devices)
        if int(env["WORLD_SIZE"]) != size or int(env["LOCAL_RANK"]) != local_rank:
            raise InputError(
                f"{env['WORLD_SIZE']} processes were launched, and {wanted}. Launch one for each device."
            )
        return RankInfo(node, local_rank, False, env["MASTER_ADDR"], int(env["MASTER_PORT"]))

    # SLURM_NTASKS is set in a batch script too, where only one process runs.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == nodes == 1:
        return RankInfo(starts_others=True)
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
    return RankInfo(
        int(env["SLURM_NODEID"]),
        int(env["SLURM_LOCALID"]),
        tasks < size,
        env.get("MASTER_ADDR", first),
        int(env.get("MASTER_PORT", port)),
    )


def is_first() -> bool:
    """Whether this process was rank 0 of its latest run."""
    return rank_zero_only.rank == 0  # type: ignore[attr-defined]


class Ranks:
    """A context in which this process is one of a run's. With one device it does nothing.

    The first call of `on_rank_zero` starts the other processes, unless a launcher has, and connects them all.

    Args:
        worker: The module that a started process runs. It finds `config` pickled on its stdin.
        on_stuck: Called with the cause, from another thread, before a process that hangs is ended.
    """

    def __init__(
        self, devices: Devices, worker: str, config: Mapping[str, Any], on_stuck: Callable[[str], None]
    ) -> None:
        self.devices, self.info = devices, find_rank(len(devices.local), devices.nodes)
        self.rank, self.size = self.info.node * len(devices.local) + self.info.local_rank, devices.world_size
        self.device = devices.local[self.info.local_rank]
        # Lightning has guessed this from SLURM's variables.
        rank_zero_only.rank = self.rank  # type: ignore[attr-defined]
        self._worker, self._config, self._on_stuck = worker, config, on_stuck
        self._store: Any = None
        self._shared_error: BaseException | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._cleanup, self._has_exited = ExitStack(), threading.Event()
        self._cleanup.callback(self._has_exited.set)  # last, since NCCL can hang while it closes too

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._on_stuck = lambda cause: None  # the run has its final status
        with self._cleanup, suppress(dist.DistError):
            if self._store is None or self._posted_failure() is not None:
                self._end_others()
            elif self.rank == 0:
                self._store.set("over", "")
            else:  # srun may end all tasks as soon as one has left with a status other than 0
                self._wait(lambda: self._store.check(["over"]), _SHUTDOWN_TIMEOUT)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0, and return its result, or raise its refusal, on every rank."""
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.rank == 0 else None
        except (InputError, MeasurementError, AlreadyFinished) as error:
            if self._store is None and self.info.port is None:  # no other has been started
                raise
            outcome[1] = error
        if self.size > 1:
            self._connect()
            dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise self.shared(outcome[1])
        return outcome[0]

    def shared(self, error: BaseException) -> BaseException:
        """`error`, noted as one that every rank raises now."""
        self._shared_error = error
        return error

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_max(self, *values: int) -> list[int]:
        """Each of `values` at its largest among the ranks."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tell the others why this rank fails, or turn a broken connection into the reason for it."""
        try:
            yield
        except BaseException as error:
            if self._store is None or error is self._shared_error or isinstance(error, SharedFailure):
                raise
            if isinstance(error, dist.DistError) or (
                isinstance(error, RuntimeError) and "gloo" in str(error)
            ):
                cause = (
                    self._posted_failure()
                    or "Another process of the run has gone, perhaps killed for want of memory."
                )
                self._post_failure(cause)
                raise PeerFailed(f"{cause} Add resume=true to go on from the last checkpoint.") from error
            what = "a signal" if isinstance(error, Interrupted) else f"{type(error).__name__}: {error}"
            self._post_failure(f"Process {self.rank} of the run was stopped by {what.rstrip('.')}.")
            raise

    def _post_failure(self, cause: str) -> None:
        with suppress(dist.DistError):
            # Only the first is kept: it is the cause, and the rest follow from it.
            self._store.compare_set("failure", "", cause)

    def _posted_failure(self) -> str | None:
        try:
            return self._store.get("failure").decode() if self._store.check(["failure"]) else None
        except dist.DistError:
            return "The run's first process has gone."

    def _connect(self) -> None:
        if self._store is not None:
            return
        info, device = self.info, self.device
        self._configure_node()
        # torchrun's store outlives a run, and even its processes.
        is_persistent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        store: Any = None
        port = info.port or 0
        if self.rank == 0 and info.address == LOOPBACK and not is_persistent:
            with socket.create_server((LOOPBACK, port)) as listener:  # torch would bind every interface
                port, descriptor = listener.getsockname()[1], listener.detach()
            options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": descriptor}
            store = dist.TCPStore(LOOPBACK, port, self.size, True, _TIMEOUT, **options)
        if info.starts_others:
            self._start_others(port)
        if store is None:
            url = f"tcp://{f'[{info.address}]' if ':' in info.address else info.address}:{port}"
            store = next(dist.rendezvous(url, self.rank, self.size, timeout=_TIMEOUT))[0]
        suffix = (
            f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}.{next(_rendezvous_count)}"
            if is_persistent
            else ""
        )
        self._store = dist.PrefixStore(f"equidyn{suffix}", store)
        self._store.add("arrived", 1)
        self._wait(self._have_all_arrived, _TIMEOUT.total_seconds())
        if hasattr(module := torch.get_device_module(device), "set_device"):
            module.set_device(device)
        backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
        dist.init_process_group(
            backend, store=self._store, rank=self.rank, world_size=self.size, timeout=_TIMEOUT
        )
        self._cleanup.callback(dist.destroy_process_group)
        threading.Thread(target=self._watch, daemon=True).start()

    def _configure_node(self) -> None:
        settings = {}
        if "OMP_NUM_THREADS" not in os.environ:  # with it set, Lightning leaves the number alone too
            is_own = "SLURM_CPUS_PER_TASK" in os.environ and not self.info.starts_others
            cpus = suggested_max_num_workers(1) + 1
            share = int(os.environ["SLURM_CPUS_PER_TASK"]) if is_own else cpus // len(self.devices.local)
            self._cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(max(min(share, torch.get_num_threads()), 1))
            settings["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        if "GLOO_SOCKET_IFNAME" not in os.environ and self.devices.nodes == 1 and sys.platform == "linux":
            settings["GLOO_SOCKET_IFNAME"] = "lo"
        for name, value in settings.items():
            os.environ[name] = value
            self._cleanup.callback(os.environ.pop, name, None)

    def _start_others(self, port: int) -> None:
        self._cleanup.callback(self._end_others)
        for local_rank in range(1, len(self.devices.local)):
            env = os.environ | {
                "RANK": str(self.rank + local_rank),
                "LOCAL_RANK": str(local_rank),
                "WORLD_SIZE": str(self.size),
                "MASTER_ADDR": self.info.address,
                "MASTER_PORT": str(port),
                "PYTHONPATH": os.pathsep.join(sys.path),  # where the user's own modules are
            }
            # In a session of its own, Ctrl-C reaches it only through us. It ends when its stdin does.
            command = [sys.executable, "-m", self._worker]
            child = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True)
            self._children.append(child)
            assert child.stdin is not None
            pickle.dump(dict(self._config), child.stdin)
            child.stdin.flush()

    def _end_others(self) -> None:
        while self._children:
            with self._children.pop() as child:
                child.kill()  # it writes nothing, so it has nothing to finish

    def _have_all_arrived(self) -> bool:
        if statuses := [child.returncode for child in self._children if child.poll() is not None]:
            raise PeerFailed(f"Another process of the run ended with status {statuses[0]} as it started.")
        return self._store.add("arrived", 0) == self.size

    @staticmethod
    def _wait(condition: Callable[[], bool], seconds: float) -> None:
        end = time.monotonic() + seconds
        while not condition() and time.monotonic() < end:
            time.sleep(0.05)

    def _watch(self) -> None:
        """gloo raises when a peer goes. NCCL only waits, and nothing but an exit gets a rank out of that."""
        cause = None
        while cause is None and not self._has_exited.wait(1):
            ended = any(child.poll() is not None for child in list(self._children))
            cause = self._posted_failure() or ("Another process of the run has gone." if ended else None)
        if cause is not None and not self._has_exited.wait(_STUCK_TIMEOUT):
            print(f"error: {cause}", file=sys.stderr, flush=True)
            with suppress(OSError):
                self._on_stuck(cause)
            os._exit(1)
