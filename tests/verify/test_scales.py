"""The default tolerance on whole outputs: each element is judged by its own scale. Nothing here is built or timed."""

import numpy as np
import pytest

from truetune.core.arguments import Layout, Role
from truetune.core.backend import Passed
from truetune.devices.host.memory import HostMemory, bytes_of
from truetune.verify.checker import Checker
from truetune.verify.spec import Spec

NORMAL = np.random.default_rng(0).standard_normal(4096, np.float32)


def passes(op, reference, x):
    layout = Layout(x.dtype.name, x.itemsize, x.shape, (1,))
    right = reference(x).astype(x.dtype)
    specs = [Spec("x", Role.IN, layout, x.view(np.uint8)), Spec("y", Role.OUT, layout, None, right.view(np.uint8))]
    checker = Checker(HostMemory(), specs)
    given, written = (bytes_of(checker.buffers[name].data).view(x.dtype) for name in "xy")

    def launch(limit_s):
        written[:] = op(given)
        return 0.0

    return isinstance(checker.check(launch, 1.0), Passed)


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def without_small(function):
    return lambda x: np.where((y := function(x)) < y.max() / 1e4, 0, y)


def masked(x, others):
    return np.where(np.arange(len(x)) % 2, -1e30, others)


@pytest.mark.parametrize(
    ("op", "reference", "x"),
    [
        (lambda x: x.cumsum() - x, np.cumsum, np.abs(NORMAL)),
        (without_small(softmax), softmax, 3 * NORMAL),
        (without_small(np.exp), np.exp, 3 * NORMAL),
        (lambda x: masked(x, 0), lambda x: masked(x, x), NORMAL),
    ],
    ids=["an exclusive scan", "softmax", "exp", "zeros beside a mask"],
)
def test_large_values_excuse_no_lost_small_ones(op, reference, x):
    assert not passes(op, reference, x)
    assert passes(reference, lambda x: reference(x.astype(np.float64)), x)


def test_sums_in_another_order_pass_beside_one_huge_value():
    x = NORMAL.astype(np.float64)
    x[7] = 1e12

    def window_sums(x, order):
        return sum(np.roll(x, shift) for shift in order)

    assert passes(lambda x: window_sums(x, range(63, -1, -1)), lambda x: window_sums(x, range(64)), x)


@pytest.mark.parametrize(("off_by", "count", "advised"), [(1, 3, True), (2, 3, False), (1, 2000, False)])
def test_a_few_small_integers_that_are_off_by_one_get_the_advice_of_a_tolerance(off_by, count, advised):
    right = (20 * NORMAL).astype(np.int8)
    spec = Spec("q", Role.OUT, Layout("int8", 1, right.shape, (1,)), None, right.view(np.uint8))
    checker = Checker(HostMemory(), [spec])

    def launch(limit_s):
        bytes_of(checker.buffers["q"].data).view(np.int8)[:] = right + off_by * (np.arange(right.size) < count)
        return 0.0

    failure = checker.check(launch, 1.0)

    assert (failure.status, "tolerance={'q': (0, 1)}" in failure.detail) == ("wrong", advised)
