"""What reaches a worker process, and at what cost."""

import tracemalloc
from contextlib import closing

import numpy as np

from truetune.workers.process import ProcessWorker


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
