import pytest
from hypothesis import given
from hypothesis import strategies as st

from truetune import InputError
from truetune.resources import Argsort, Reduce, Scan, TopK, footprint, plan, radix_sort_bytes


def test_batched_operations_fit_every_block_with_the_fewest_items_that_cover_them():
    pairs = plan([Argsort(4096), Scan(4096), TopK(4096, k=8)], "9.0").pairs

    assert [threads for threads, _ in pairs] == list(range(32, 1025, 32))
    assert all(threads * (items - 1) < 4096 <= threads * items for threads, items in pairs)


def test_an_operation_that_is_not_batched_takes_at_most_1024_elements():
    assert plan([Scan(1024, batched=False)], "9.0").pairs == [(1024, 1)]

    refused = plan([Reduce(64), Scan(1025, batched=False)], "9.0")

    assert (refused.fits, refused.splits) == (False, ())
    assert "operations[1]" in refused.reason
    assert "not batched, so 1,024 threads hold only 1,024 elements" in refused.reason


def test_top_k_is_sized_by_its_input():
    sizes = {footprint([TopK(8192, k=k)], 256).reused_bytes for k in (1, 8192)}

    assert sizes == {radix_sort_bytes(256, 32, 4, 4)}


def test_each_operation_takes_the_items_of_its_own_input():
    block = footprint([Argsort(256), Scan(100_000), Reduce(100, batched=False)], 128)

    assert block.items == (2, 782, 1)
    assert block.reused_bytes == radix_sort_bytes(128, 2, 4, 4)


def test_separate_buffers_that_overflow_are_split_with_the_figures():
    operations = [Argsort(8192), Scan(8192), TopK(8192, k=8)]

    split = plan(operations, "9.0", reuse=False, static=True)

    assert (split.fits, split.splits) == (False, (2,))
    assert "49,152" in split.reason
    assert "One reused buffer would fit" in split.reason
    assert plan(operations, "9.0", static=True).fits
    assert plan(operations, "9.0", reuse=False).fits


def test_operations_that_need_different_blocks_are_split_even_with_reuse():
    split = plan([Scan(1024, batched=False), Argsort(1024, radix_bits=7)], "9.0")

    assert split.splits == (1,)
    assert "rules out blocks below 1,024 threads" in split.reason


def test_the_device_decides_what_fits():
    assert [plan([Argsort(30_000)], cc).fits for cc in ("8.6", "9.0")] == [False, True]


def test_a_sort_longer_than_its_counters_never_fits():
    assert "65,535" in plan([Argsort(65_536, key_bytes=1, index_bytes=0)], "9.0").reason


OPERATIONS = st.one_of(
    st.builds(Argsort, st.integers(1, 9000), radix_bits=st.integers(3, 8)),
    st.builds(Scan, st.integers(1, 1024), batched=st.booleans()),
    st.builds(Reduce, st.integers(1, 9000)),
)


@given(st.lists(OPERATIONS, min_size=1, max_size=6), st.booleans())
def test_every_part_of_a_split_fits_and_none_could_be_longer(operations, reuse):
    def planned(start, end):
        return plan(operations[start:end], "8.0", reuse=reuse, static=True)

    edges = [0, *planned(0, None).splits, len(operations)]

    assert all(planned(*edges[i : i + 2]).fits for i in range(len(edges) - 1))
    assert not any(planned(edges[i], edges[i + 1] + 1).fits for i in range(len(edges) - 2))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Argsort(0), "elements"),
        (lambda: Argsort(8, index_bytes=-1), "index_bytes"),
        (lambda: TopK(8, k=9), "k must be a whole number from 1 to 8"),
        (lambda: Scan(8, algorithm="rake"), "Did you mean raking"),
        (lambda: plan([], "9.0"), "must be a list"),
        (lambda: plan(Scan(8), "9.0"), "must be a list"),
        (lambda: plan(["scan"], "9.0"), "must be a list"),
        (lambda: plan([Scan(8)], "1.0"), "not known"),
        (lambda: footprint([Scan(1000)], 128, 4), "hold only 512 elements"),
    ],
)
def test_bad_plans_are_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
