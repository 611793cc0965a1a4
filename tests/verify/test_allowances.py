"""The differences that a right kernel is allowed must excuse no wrong one."""

import numpy as np
import pytest

from truetune.core.arguments import Layout, Role
from truetune.core.backend import Passed
from truetune.devices.host.memory import HostMemory
from truetune.verify.checker import Checker
from truetune.verify.spec import SharedView, Spec

HOST = HostMemory()


def layout_of(values):
    strides = tuple(each // values.itemsize for each in values.strides)
    return Layout(values.dtype.name, values.itemsize, values.shape, strides)


def passes(specs, right, found):
    """Return whether a launch that writes `found` to the start of `out` passes, after one that wrote `right`."""
    checker = Checker(HOST, specs)

    def writing(values):
        def launch(limit_s):
            HOST.upload(checker.arrays()["out"].part(0, values.nbytes), values.view(np.uint8))
            return 0.0

        return launch

    assert isinstance(checker.check(writing(right), 1.0, adopt=True), Passed)
    return isinstance(checker.check(writing(found), 1.0), Passed)


def integers_pass(x, right, found):
    given = Spec("x", Role.IN, layout_of(x), x.ravel().view(np.uint8))
    return passes([given, Spec("out", Role.OUT, layout_of(right), None)], right, found)


def test_a_wrong_count_of_flags_is_not_taken_for_a_tie_between_indices():
    flags = np.arange(1000, dtype=np.int32) % 2

    assert not integers_pass(flags, np.int32([500]), np.int32([498]))


def test_indices_of_many_rows_may_tie_among_few_values():
    x = np.random.default_rng(0).integers(0, 3, (50, 40))

    assert integers_pass(x, x.argmax(1), 39 - x[:, ::-1].argmax(1))


@pytest.mark.parametrize("is_regrouped", [True, False])
def test_fewer_values_with_the_same_total_pass_only_if_they_were_regrouped(is_regrouped):
    sums = np.random.default_rng(0).standard_normal(4096).astype(np.float16)
    found = sums.reshape(-1, 2).sum(1) if is_regrouped else sums[:-16]

    assert passes([Spec("out", Role.OUT, layout_of(sums), None, partial=True, slots=True)], sums, found) is is_regrouped


def test_a_small_last_part_may_be_added_to_the_one_before():
    parts = np.float16([640, 2])
    spec = Spec("out", Role.OUT, layout_of(parts), None, partial=True, slots=True)

    assert passes([spec], parts, np.float16([642])) and not passes([spec], parts, np.float16([640]))


@pytest.mark.parametrize(("word", "is_right"), [(3, True), (70, False)])
def test_indices_beside_floats_in_one_storage_must_be_equal(word, is_right):
    scores, indices = np.linspace(1, 2, 64, dtype=np.float32), np.arange(64, dtype=np.int32)
    right = np.concatenate([scores.view(np.int32), indices])
    views = SharedView("scores", 0, layout_of(scores)), SharedView("indices", 256, layout_of(indices))
    spec = Spec("out", Role.OUT, layout_of(right.view(np.float32)), None, mixed=True, views=views)
    found = right.copy()
    found[word] += 1

    assert passes([spec], right, found) is is_right
