"""Arrays so large that they exist once, in every kind of memory."""

import numpy as np
import pytest

from truetune.core.arguments import Layout, Role
from truetune.core.backend import Overwritten, Passed
from truetune.core.memory import CHUNK, Change, Parts
from truetune.devices.host.memory import HostMemory
from truetune.verify.arrays import Moved
from truetune.verify.checker import Checker
from truetune.verify.chunks import Selection, copy_of, digest_of
from truetune.verify.spec import Spec

LARGE = 1 << 20
COUNT = LARGE // 4 + 100  # so that the last chunk is short
LAYOUT = Layout("float32", 4, (COUNT,), (1,))
VALUES = np.random.default_rng(0).random(COUNT, np.float32) + 1
HOST = HostMemory()


@pytest.fixture(autouse=True)
def _large_from_a_mebibyte(monkeypatch):
    for module in ("buffer", "arrays"):
        monkeypatch.setattr(f"truetune.verify.{module}.LARGE", LARGE)


@pytest.fixture
def allocated(memory, monkeypatch):
    """The sizes of the large allocations."""
    sizes, allocate = [], memory.allocate

    def noting(size):
        if size >= LARGE:
            sizes.append(size)
        return allocate(size)

    monkeypatch.setattr(memory, "allocate", noting)
    return sizes


@pytest.fixture
def array(memory):
    return copy_of(memory, VALUES.view(np.uint8))


def no_room(memory, monkeypatch):
    monkeypatch.setattr(memory, "room", lambda: LARGE)


def writing(memory, checker, values):
    """Return a launch that writes these values, by index."""

    def launch(limit_s):
        for index, value in values.items():
            memory.upload(checker.arrays()["x"].part(4 * index, 4), np.float32([value]).view(np.uint8))
        return 0.0

    return launch


def is_intact(memory, array):
    return np.array_equal(memory.download(array).view(np.float32), VALUES)


@pytest.mark.parametrize(("start", "size"), [(0, 100 * CHUNK), (0, 100 * CHUNK + 7), (3, 100 * CHUNK + 2), (4, 70_000)])
def test_a_digest_is_the_same_on_every_device_and_sees_any_bit(memory, start, size):
    data = np.random.default_rng(1).integers(0, 256, start + size, np.uint8)
    first = digest_of(memory, copy_of(memory, data).part(start, size))
    assert first == digest_of(HOST, HOST.over(data[start:].copy()))

    for at in (start, start + size // 2, start + size - 1):
        changed = data.copy()
        changed[at] ^= 0x80
        assert digest_of(memory, copy_of(memory, changed).part(start, size)) != first


@pytest.mark.parametrize("change", [np.negative, lambda x: np.roll(x, CHUNK // 8), lambda x: np.roll(x, 1)])
def test_a_digest_sees_signs_and_order(change):
    values = np.random.default_rng(0).random(100 * CHUNK)

    assert digest_of(HOST, HOST.over(change(values))) != digest_of(HOST, HOST.over(values))


def test_chunks_are_copied_out_and_in_with_a_short_last_one(memory):
    data = np.random.default_rng(2).integers(1, 256, 5 * CHUNK + 10, np.uint8)
    selection, target = Selection(memory, np.int64([1, 3, 5]), data.size), copy_of(memory, np.zeros_like(data))

    selection.scatter(target, parts := selection.gather(copy_of(memory, data)))

    assert parts.size == 2 * CHUNK + 10
    assert np.array_equal(memory.download(target), np.where(np.arange(data.size) // CHUNK % 2, data, 0))


def test_an_input_that_is_only_read_is_not_copied(memory, array, allocated):
    checker = Checker(memory, [Spec("x", Role.IN, LAYOUT, array)])

    assert isinstance(checker.check(writing(memory, checker, {}), 1.0, adopt=True), Passed)
    assert (checker.arrays()["x"].address, allocated) == (array.address, [])


def test_a_write_to_an_input_that_exists_once_ends_the_process(memory, array):
    checker = Checker(memory, [Spec("x", Role.IN, LAYOUT, array)])

    with pytest.raises(Overwritten) as raised:
        checker.check(writing(memory, checker, {COUNT - 1: 0}), 1.0)

    assert (raised.value.fatal, raised.value.failure.status) == (True, "modified_input")
    assert raised.value.chunks["x"].tolist() == [LARGE // CHUNK]


def test_a_write_to_an_input_that_came_from_the_host_is_undone(memory):
    checker = Checker(memory, [Spec("x", Role.IN, LAYOUT, np.append(np.float32(0), VALUES)[1:].view(np.uint8))])

    assert checker.check(writing(memory, checker, {5000: 0}), 1.0).status == "modified_input"
    assert is_intact(memory, checker.arrays()["x"])


def test_a_pool_is_judged_by_the_chunks_that_are_written(memory, array, allocated):
    checker, right = Checker(memory, [Spec("x", Role.IN_OUT, LAYOUT, array)]), {5000: 7, COUNT - 1: 8}
    assert isinstance(checker.check(writing(memory, checker, right), 1.0, adopt=True), Passed)
    allocated.clear()

    assert isinstance(checker.check(writing(memory, checker, right), 1.0), Passed)
    assert (checker.outputs[0].size, allocated) == (CHUNK + 400, [])
    assert "starting at x[5000]: 9 instead of 7" in checker.check(writing(memory, checker, right | {5000: 9}), 1).detail
    assert f"starting at x[{COUNT - 1}]" in checker.check(writing(memory, checker, {5000: 7}), 1.0).detail
    assert is_intact(memory, array)


def test_a_write_to_another_part_of_a_pool_is_wrong(memory, array):
    checker = Checker(memory, [Spec("x", Role.IN_OUT, LAYOUT, array, borrowed=True)])
    checker.check(writing(memory, checker, {5000: 7}), 1.0, adopt=True)

    outcome = checker.check(writing(memory, checker, {5000: 7, 100: 9}), 1.0)

    assert (outcome.status, "starting at x[100]: 9 instead" in outcome.detail) == ("wrong", True)
    assert isinstance(checker.check(writing(memory, checker, {5000: 7}), 1.0), Passed)
    assert is_intact(memory, array)


def test_a_pool_with_no_room_for_a_copy_names_the_chunks_to_keep_next_time(memory, array, monkeypatch):
    no_room(memory, monkeypatch)
    checker = Checker(memory, [Spec("x", Role.IN_OUT, LAYOUT, array)])
    with pytest.raises(Overwritten) as raised:
        checker.check(writing(memory, checker, {5000: 7}), 1.0, adopt=True)

    again = copy_of(memory, VALUES.view(np.uint8))
    checker = Checker(memory, [Spec("x", Role.IN_OUT, LAYOUT, again, written=raised.value.chunks["x"])])

    assert isinstance(checker.check(writing(memory, checker, {5000: 7}), 1.0, adopt=True), Passed)
    assert checker.check(writing(memory, checker, {}), 1.0).status == "wrong"


def test_a_reference_may_give_only_the_chunks_that_change(memory, array):
    chunk = VALUES[1024:2048].copy()
    chunk[6] = 7
    checker = Checker(memory, [Spec("x", Role.IN_OUT, LAYOUT, array, Parts(np.int64([1]), chunk.view(np.uint8)))])

    assert isinstance(checker.check(writing(memory, checker, {1030: 7}), 1.0), Passed)
    assert checker.check(writing(memory, checker, {}), 1.0).status == "wrong"


def test_an_array_that_is_mostly_written_moves_and_is_compared_whole(memory, array):
    checker = Checker(memory, [Spec("x", Role.IN_OUT, LAYOUT, array)])

    def zeroing(size):
        return lambda limit_s: memory.fill(checker.arrays()["x"].part(0, size), 0) or 0.0

    with pytest.raises(Moved):
        checker.check(zeroing(LARGE), 1.0, adopt=True)

    assert isinstance(checker.check(zeroing(LARGE), 1.0, adopt=True), Passed)
    assert checker.check(zeroing(LARGE - 4), 1.0).status == "wrong"
    assert is_intact(memory, array)


def test_a_partial_output_is_a_pool_too(memory, array):
    checker = Checker(memory, [Spec("x", Role.OUT, LAYOUT, array, partial=True, borrowed=True)])
    right = {5000: VALUES[5000], 9000: 1}  # the first is what the caller's array holds already
    assert isinstance(checker.check(writing(memory, checker, right), 1.0, adopt=True), Passed)

    assert checker.check(writing(memory, checker, {9000: 1}), 1.0).status == "unwritten"
    assert checker.check(writing(memory, checker, right | {20_000: 1}), 1.0).covers_more
    assert isinstance(checker.check(writing(memory, checker, right), 1.0), Passed)
    assert (checker.outputs[0].size, is_intact(memory, array)) == (3 * CHUNK, True)


def test_a_derived_case_changes_a_large_input_in_place_and_puts_it_back(memory, array):
    checker = Checker(memory, [Spec("x", Role.IN, LAYOUT, array)])

    with checker.derived({checker.changeable_inputs()[0]: Change(factor=2.0)}) as derived:
        assert np.array_equal(memory.download(array).view(np.float32), 2 * VALUES)
        assert isinstance(derived.check(writing(memory, derived, {}), 1.0, adopt=True), Passed)

    assert is_intact(memory, array)


@pytest.mark.parametrize("borrowed", [False, True])
def test_an_input_with_no_room_for_a_copy_is_left_as_it_is_and_named(memory, array, allocated, monkeypatch, borrowed):
    no_room(memory, monkeypatch)
    checker = Checker(memory, [Spec("x", Role.IN, LAYOUT, array, borrowed=borrowed)])

    assert (checker.changeable_inputs(), allocated) == ([], [])
    assert "A copy of x does not fit" in str(checker.notices[0])
