"""What reaches a worker process, and at what cost."""

import os
import resource
import subprocess
import sys
import time
import tracemalloc
from contextlib import ExitStack, closing

import numpy as np
import pytest
from processes import is_running, wait_until

from truetune.core.errors import InputError
from truetune.workers.packed import Packed
from truetune.workers.process import ProcessWorker
from truetune.workers.programs import run_program


def test_arrays_of_any_layout_reach_a_worker_whole():
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    sent = [grid, grid.T, grid[:, ::2], np.zeros((0, 3)), np.array(7), np.frombuffer(b"fixed", np.uint8)]

    with closing(ProcessWorker(None)) as worker:
        returned = worker.submit(lambda _, arrays: arrays, sent).result()

    for before, after in zip(sent, returned, strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


def test_a_large_array_is_sent_without_a_copy():
    ones = np.ones(2**24, np.uint8)

    with closing(ProcessWorker(None)) as worker:
        tracemalloc.start()
        try:
            total = worker.submit(lambda _, array: int(array.sum()), ones).result()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert total == ones.size
    assert peak < ones.nbytes / 4


def test_a_worker_that_shrinks_keeps_one_process_and_can_grow_again(tmp_path):
    def meet(_, folder):
        (folder / str(os.getpid())).touch()
        while len(os.listdir(folder)) < 3:
            time.sleep(0.01)
        return os.getpid()

    def three_at_once(name):
        (tmp_path / name).mkdir()
        return {each.result() for each in [worker.submit(meet, tmp_path / name, limit_s=60) for _ in range(3)]}

    with closing(ProcessWorker(None, 3)) as worker:
        first = three_at_once("first")
        worker.shrink()
        wait_until(lambda: sum(map(is_running, first)) == 1, 20)
        second = three_at_once("second")

    assert len(first & second) == 1
    assert not any(map(is_running, second))


def test_a_packed_value_names_the_packages_that_loading_it_imports():
    assert "numpy" in Packed({"x": [np.ones(2)]}, []).packages
    assert "numpy" not in Packed({"x": [1.0]}, []).packages


def test_every_request_hears_at_once_that_a_worker_could_not_load_its_state():
    class Refusing:
        def warm(self):
            raise InputError("no such device")

    with closing(ProcessWorker(Refusing())) as worker:
        errors = [worker.submit(lambda _: 1).exception(timeout=60) for _ in range(2)]

    assert list(map(str, errors)) == ["no such device"] * 2


def test_a_program_runs_from_a_process_with_over_a_thousand_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2048:
        pytest.skip("needs a higher limit on open files")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        while stack.enter_context(open(os.devnull)).fileno() < 1024:
            pass

        ending = run_program(["echo", "ran"])

    assert (ending.failure, ending.stdout) == (None, b"ran\n")


KILLED_WHILE_STARTING = """
import os, subprocess, sys
from truetune.workers.child import Child
from truetune.workers.server import WorkerOptions

start, left = subprocess.Popen, [int(sys.argv[1])]

def start_and_die(*arguments, **options):
    process = start(*arguments, **options)
    left[0] -= 1
    if not left[0]:
        os.kill(os.getpid(), 9)
    return process

subprocess.Popen = start_and_die
Child(b"", WorkerOptions()).ask([], None)
"""


@pytest.mark.parametrize("processes", ["1", "2"])
def test_a_tuner_that_is_killed_while_it_starts_a_worker_leaves_no_folder(tmp_path, processes):
    command = [sys.executable, "-c", KILLED_WHILE_STARTING, processes]

    assert subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == -9

    wait_until(lambda: not any(tmp_path.iterdir()), limit_s=10)
    assert not any(tmp_path.iterdir())
