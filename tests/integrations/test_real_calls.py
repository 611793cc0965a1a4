"""Arguments that are nested, that share memory, or that are updated in place."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from jobs import first_is_default, statuses, written
from scripted import ScriptedKernel

import truetune as tt


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def refusal(old, new, **options):
    result = tt.compare(old, new, **options)
    assert result.verified == "reference"
    return result.trials[1].detail if result.verdict == "wrong" else ""


def containers():
    """Return each kind of container around an array, with the array's path and the way to reach it."""

    @dataclass(frozen=True, slots=True)
    class Frozen:
        values: object

    class Cache:
        def __init__(self, values):
            self.values, self.owner, self.library = values, self, np

    x, pair = normal(256), namedtuple("Pair", "count values")
    return {
        "list": ([1.0, x], "state[1]", lambda state: state[1]),
        "nested": ({"m": (x, "text")}, "state['m'][0]", lambda state: state["m"][0]),
        "named tuple": (pair(1, x), "state.values", lambda state: state.values),
        "dataclass": (Frozen(x), "state.values", lambda state: state.values),
        "own class": (Cache(x), "state.values", lambda state: state.owner.values),
    }


@pytest.mark.parametrize("kind", containers())
def test_an_update_inside_a_container_is_an_output(kind):
    state, path, reach = containers()[kind]

    def old(state):
        reach(state)[:] *= 2
        return 1.0

    def new(state):
        reach(state)[:-1] *= 2
        return 1.0

    assert f"1 of 256 elements of {path} differ" in refusal(old, new, arguments={"state": state})
    assert np.array_equal(reach(state), normal(256))


def test_a_right_step_passes_whether_it_updates_in_place_or_rebinds():
    def old(params, grads):
        for param, grad in zip(params, grads, strict=True):
            param -= 0.1 * grad

    def new(params, grads):
        params[:] = [param - 0.1 * grad for param, grad in zip(params, grads, strict=True)]

    arguments = {"params": [normal(64), normal(8, 4)], "grads": [normal(64, seed=1), normal(8, 4, seed=2)]}

    assert refusal(old, new, arguments=arguments) == refusal(new, old, arguments=arguments) == ""


def test_two_buffers_may_swap_places():
    def old(state):
        state.next[:] = state.now + 1
        state.now, state.next = state.next, state.now

    def new(state):
        state.now, state.next = state.now + 1, state.now.copy()

    assert refusal(old, new, arguments={"state": SimpleNamespace(now=normal(64), next=normal(64, seed=1))}) == ""


def test_an_array_that_is_added_to_a_container_is_an_output():
    def old(cache, x):
        cache.append(2 * x)
        return x + cache[0]

    arguments = {"cache": [normal(64)], "x": normal(64, seed=1)}

    assert "cache[1] (afterwards)" in refusal(old, lambda cache, x: x + cache[0], arguments=arguments)


def test_a_remembered_answer_is_caught_when_the_inputs_come_in_a_tuple():
    kept = []

    def new(pair):
        kept.append(kept[0] if kept else pair[0] * pair[1])
        return kept[0].copy()

    assert refusal(lambda pair: pair[0] * pair[1], new, arguments={"pair": (normal(256), normal(256, seed=1))})


def test_a_rewrite_may_not_change_an_array_in_a_container_that_old_only_reads():
    def new(pair):
        return np.multiply(*pair, out=pair[0]).copy()

    said = refusal(lambda pair: pair[0] * pair[1], new, arguments={"pair": (normal(256), normal(256, seed=1))})

    assert "elements of pair[0] were changed" in said


def test_an_input_that_old_uses_as_working_memory_can_be_marked_so():
    def old(x):
        x -= x.max()
        return np.exp(x)

    def new(x):
        return np.exp(x - x.max())

    assert "tt.Scratch" in refusal(old, new, arguments={"x": normal(256)})
    assert refusal(old, new, arguments={"x": tt.Scratch(normal(256))}) == ""


@pytest.mark.parametrize("returns", [True, False])
def test_a_reference_that_updates_in_place_judges_the_updates(returns):
    def step(params, RATE):
        params[0] -= RATE * params[1]
        return params[1].sum() if returns else None

    job = tt.Job(
        tt.Function(step),
        first_is_default({"RATE": [0.2, 0.1]}),
        arguments={"params": [normal(64), normal(64, seed=1)]},
        reference=lambda params: step(params, 0.1),
    )
    result = tt.tune(job)

    assert (statuses(result, "RATE"), result.verified) == ({0.2: "wrong", 0.1: "ok"}, "reference")


def test_a_range_may_name_a_container():
    def old(pair):
        return np.maximum(pair[0], 0) + pair[1]

    arguments = {"pair": (np.abs(normal(256)), normal(256))}

    assert "ranges=" in refusal(old, lambda pair: pair[0] + pair[1], arguments=arguments)
    assert refusal(old, lambda pair: pair[0] + pair[1], arguments=arguments, ranges={"pair": (0, None)}) == ""


def test_an_input_that_must_be_positive_does_not_hide_a_dropped_relu_on_another():
    arguments = {"x": np.abs(normal(256)), "variance": np.abs(normal(256, seed=1)) + 1}

    def old(x, variance):
        return np.maximum(x, 0) / np.sqrt(variance)

    assert "positive and negative" in refusal(old, lambda x, variance: x / np.sqrt(variance), arguments=arguments)


def test_an_argument_that_is_nested_too_deeply_is_refused():
    deep = [normal(4)]
    for _ in range(200):
        deep = [deep]

    with pytest.raises(tt.InputError, match="nested over 100 levels"):
        tt.compare(len, len, arguments={"obj": deep})


# Modules


def network(device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32), torch.nn.Linear(32, 32)
    layers[2].weight = layers[0].weight
    return {"model": torch.nn.Sequential(*layers).to(device), "x": torch.randn(64, 32, device=device)}


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_modules_buffers_are_outputs_and_its_tied_weights_stay_tied(device):
    def by_layers(model, x):
        assert model[0].weight is model[2].weight and type(model[0].weight).__name__ == "Parameter"
        return model[2](model[1](model[0](x)))

    def forgetful(model, x):
        model[1].momentum = 0.0
        return model(x)

    assert refusal(lambda model, x: model(x), by_layers, arguments=network(device)) == ""
    assert "model.1.running_mean" in refusal(lambda model, x: model(x), forgetful, arguments=network(device))


@pytest.mark.parametrize("device", DEVICES)
def test_a_rewrite_that_keeps_the_weights_that_it_first_saw_is_wrong(device):
    kept = []

    def new(model, x):
        kept.append(kept[0] if kept else model[0].weight.detach().clone())
        return x @ kept[0].T + model[0].bias

    assert refusal(lambda model, x: model[0](x), new, arguments=network(device))


# Shared memory

SHIFT = """
    void k(float *y, const float *x, int n) {
      if (V) for (int i = n - 1; i >= 0; i--) y[i] = 2 * x[i];
      else for (volatile int i = 0; i < n; i++) y[i] = 2 * x[i];
    }"""


@pytest.mark.parametrize("reference", [None, lambda x: 2 * x], ids=["alone", "with a reference"])
@pytest.mark.parametrize(
    ("start", "marker", "status"),
    [(1, tt.InOut, "wrong"), (0, tt.InOut, "ok"), (512, tt.InOut, "ok"), (1, tt.Out, "ok")],
)
def test_a_kernel_that_is_wrong_where_its_arrays_overlap_is_refused(tmp_path, reference, start, marker, status):
    whole = normal(1024)
    arguments = {"y": marker(whole[:512]), "x": whole[start:][:512], "n": np.int32(512)}
    kernel = ScriptedKernel(written(tmp_path / "k.c", SHIFT), "k")

    result = tt.tune(tt.Job(kernel, first_is_default({"V": [0, 1]}), arguments=arguments, reference=reference))

    assert statuses(result, "V") == {0: "ok", 1: status} and np.array_equal(whole, normal(1024))


def test_a_job_whose_arrays_come_to_overlap_is_another_job(tmp_path):
    def tuned(whole, other):
        arguments = {"y": tt.InOut(whole[:512]), "x": other[1:513], "n": np.int32(512)}
        kernel = ScriptedKernel(written(tmp_path / "k.c", SHIFT), "k")
        job = tt.Job(kernel, first_is_default({"V": [0, 1]}), arguments=arguments)
        return statuses(tt.tune(job, db=tmp_path / "t.db"), "V")[1]

    whole = normal(1024)

    assert (tuned(whole, whole.copy()), tuned(whole, whole)) == ("ok", "wrong")


@pytest.mark.parametrize("device", DEVICES)
def test_strided_views_and_other_types_still_share_their_storage(device):
    torch = pytest.importorskip("torch")
    whole = torch.from_numpy(normal(64, 3)).to(device)

    def old(column, rows, same, bits):
        assert rows is same
        column += 1
        return rows.sum(1), bits[:, 1] >> 31

    def stale(column, rows, same, bits):
        total = rows.sum(1)
        column += 1
        return total, bits[:, 1] >> 31

    arguments = {"column": whole[:, 1], "rows": whole, "same": whole, "bits": whole.view(torch.int32)}

    assert refusal(old, old, arguments=arguments) == ""
    assert "output[0]" in refusal(old, stale, arguments=arguments)
