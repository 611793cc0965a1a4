"""Compiling a call's configs on threads and in forks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from processes import wait_until

from truetune.backends.triton.slots import CompilerSlots
from truetune.workers.forks import Forks


@pytest.mark.parametrize("width", [1, 3, 6])
def test_real_builds_run_side_by_side_up_to_the_width(width):
    turns, together, inside, counts = CompilerSlots(width), threading.Barrier(width, timeout=10), [], []

    def build(_):
        with turns.take():
            inside.append(0)
            together.wait()  # ends only once `width` builds are in
            counts.append(len(inside))
            together.wait()
            inside.pop()

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(build, range(12)))

    assert counts == [width] * 12


def test_forks_share_the_work_survive_an_error_or_a_death_and_all_end(tmp_path):
    def work(item):
        (tmp_path / f"{item} {os.getpid()}").touch()
        if item == 0:
            os._exit(1)
        1 / (item - 1)

    with closing(Forks(work, 5)) as forks:
        for item in range(10):
            forks.run(item)

    done = dict(map(int, path.name.split()) for path in tmp_path.iterdir())
    assert done.keys() == set(range(10)) - {5}  # the dead one's next turn is left to the caller
    assert len(set(done.values())) == 5 and os.getpid() not in done.values()
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in done.values()), 20)
