"""Where a function's outputs lie, and what it keeps from one call to the next."""

import numpy as np
import pytest

import truetune as tt


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def refusal(old, new, **arguments):
    result = tt.compare(old, new, arguments=arguments or {"x": normal(16, 32)})
    return result.trials[-1].detail if result.verdict == "wrong" else ""


def test_a_view_may_replace_only_a_view():
    assert "a view of x" in refusal(lambda x: x.T.copy(), lambda x: x.T)
    assert not refusal(lambda x: (x.T, x[0]), lambda x: (x.swapaxes(0, 1), x[0].copy()))


def test_outputs_may_share_an_allocation_but_no_element():
    def old(x):
        return 2 * x, x + x

    assert "in the same memory" in refusal(old, lambda x: (2 * x,) * 2)
    assert not refusal(old, lambda x: tuple(np.split(np.hstack([2 * x] * 2), 2, axis=1)))


def test_an_output_may_not_be_overwritten_by_a_later_call():
    ring = [np.empty((16, 32), np.float32) for _ in range(2)]

    def new(x):
        ring.reverse()
        return np.tanh(x, out=ring[0])

    assert "a later call" in refusal(lambda x: np.tanh(x), new)


def test_an_answer_may_not_be_kept_for_an_array_object():
    kept = {}

    def old(x):
        return x / np.linalg.norm(x)

    def new(x):
        if kept.get("input") is not x:
            kept.update(input=x, answer=old(x))
        return kept["answer"].copy()

    assert "stale answer" in refusal(old, new)


def test_a_function_that_keeps_its_first_addresses_is_wrong():
    first = []

    def new(x):
        first.append(x)
        return 2 * first[0]

    assert "with new addresses" in refusal(lambda x: 2 * x, new)


@pytest.mark.parametrize("columns", [4, 512])
def test_only_what_the_baseline_writes_of_new_memory_is_compared(columns):
    def padded(make, rows):
        def function(x):
            (x + 1).sum()  # leaves its values in a free block of the output's size
            y = make(x)
            y[:rows] = 2 * x[:rows]
            return y

        return function

    x = normal(64, 16 * columns)
    assert not refusal(padded(np.empty_like, 48), padded(np.zeros_like, 48), x=x)
    assert refusal(padded(np.empty_like, 48), padded(np.empty_like, 47), x=x)


def test_torchs_version_may_guard_repacked_weights_but_not_an_answer():
    torch, kept = pytest.importorskip("torch"), {}

    def cached(tensor, make):
        if kept.get("tensor") is not tensor or kept["version"] != tensor._version:
            kept.update(tensor=tensor, version=tensor._version, made=make())
        return kept["made"].clone()

    given = {"x": torch.tensor(normal(8, 8)), "w": torch.tensor(normal(8, 8, seed=1))}
    assert not refusal(lambda x, w: x * w.exp(), lambda x, w: x * cached(w, w.exp), **given)
    assert "stale answer" in refusal(lambda x, w: x * w, lambda x, w: cached(x, lambda: x * w), **given)


def test_a_forward_may_not_save_for_its_backward_where_the_next_call_writes():
    torch, kept = pytest.importorskip("torch"), {}

    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            kept["slope"] = x.exp()
            return x.exp()

        @staticmethod
        def backward(context, slope):
            return slope * kept["slope"]

    x = torch.tensor(normal(8, 8), requires_grad=True)
    assert "between the forward and the backward" in refusal(lambda x: x.exp(), lambda x: Exp.apply(x), x=x)


@pytest.mark.gpu
def test_a_graph_that_keeps_its_first_addresses_is_wrong():
    torch, kept = pytest.importorskip("torch"), {}

    def new(x):
        if not kept:
            kept["graph"] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(kept["graph"]):
                kept["out"] = 2 * x
        kept["graph"].replay()
        return kept["out"].clone()

    assert "with new addresses" in refusal(lambda x: 2 * x, new, x=torch.randn(2048, 2048, device="cuda"))
