"""Threads in Triton's compiler."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from truetune.backends.triton.turns import Turns


@pytest.mark.parametrize("width", [1, 3])
def test_real_builds_run_side_by_side_up_to_the_width(width):
    turns, together, inside, counts = Turns(width), threading.Barrier(width, timeout=10), [], []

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
