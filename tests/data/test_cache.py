import errno
import multiprocessing
import time
from functools import partial

import pytest

from equidyn import InputError
from equidyn.data import check_settings, smoke_plumes, turbulence
from equidyn.data._cache import write_once
from equidyn.memory import memory_limit

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def start(job):
    (process := FORK.Process(target=job, daemon=True)).start()
    return process


def statuses(processes):
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def slow_job(path, barrier):
    def write(scratch):
        with (path.parent / "writers").open("a") as log:
            log.write("x")
        scratch.write_text("who")
        time.sleep(0.2)
        scratch.write_text("whole")

    barrier.wait(60)
    assert write_once(path, write).read_text() == "whole"


def test_of_several_jobs_one_writes_and_all_read_the_whole_file(tmp_path):
    job = partial(slow_job, tmp_path / "cache" / "set.npz", FORK.Barrier(4))
    assert statuses([start(job) for _ in range(4)]) == [0] * 4
    assert (tmp_path / "cache" / "writers").read_text() == "x"


def test_jobs_that_wait_for_one_that_is_killed_mid_write_take_over(tmp_path):
    path, writing, barrier = tmp_path / "set[1].npz", FORK.Event(), FORK.Barrier(3)

    def hang(scratch):
        scratch.write_text("who")
        writing.set()
        time.sleep(60)

    doomed = start(lambda: write_once(path, hang))
    assert writing.wait(60)
    waiting = [start(partial(slow_job, path, barrier)) for _ in range(2)]
    barrier.wait(60)
    time.sleep(0.3)
    assert not path.exists()
    doomed.kill()
    assert statuses([doomed, *waiting]) == [-9, 0, 0]
    assert (tmp_path / "writers").read_text() == "x"
    assert not list(tmp_path.glob(".*.part"))


def test_a_full_disk_is_explained_and_leaves_no_file(tmp_path):
    def fill(scratch):
        scratch.write_text("who")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"Cannot write .*set.npz: No space left"):
        write_once(tmp_path / "set.npz", fill)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


def test_a_full_cache_is_read_without_writing(tmp_path):
    (tmp_path / "set.npz").touch()
    write_once(tmp_path / "set.npz", pytest.fail)
    assert [path.name for path in tmp_path.iterdir()] == ["set.npz"]


def test_settings_are_checked_without_any_work(tmp_path):
    check_settings(partial(turbulence, resolution=64), tmp_path)
    check_settings(partial(pytest.fail), tmp_path)
    with pytest.raises(InputError, match=r"data.resolution=100000 needs about .* GiB"):
        check_settings(partial(smoke_plumes, resolution=100_000), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_counts(tmp_path, line, file):
    machine = memory_limit(tmp_path)
    for name, text in {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{file}": 4096,
        "sys/fs/cgroup/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit(tmp_path) == 4096 < machine
