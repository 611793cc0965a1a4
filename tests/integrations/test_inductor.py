"""`tt.patch_inductor`: Inductor's candidates, raced with our timer."""

import math

import pytest
import triton_kernels as kernels
from inductor_parts import (
    AlgorithmSelectorCache,
    CachingAutotuner,
    Choice,
    Launcher,
    benchmarker,
    kernel_tuner,
    timings_of,
)
from triton_kernels import blocks_of, configs, rand, torch, triton

import truetune as tt

gpu = pytest.mark.gpu
OWNERS = benchmarker, CachingAutotuner, AlgorithmSelectorCache


def patchable_state():
    return [{name: each for name, each in vars(owner).items() if callable(each) or "bench" in name} for owner in OWNERS]


def test_a_kernels_fastest_config_wins_and_a_clear_loser_costs_one_short_round():
    slow, fast = Launcher(6000), Launcher(200)
    tuner = kernel_tuner([slow, fast])

    with tt.patch_inductor():
        tuner.autotune_to_one_config(torch.zeros(1), torch.zeros(1))

    assert tuner.launchers == [fast]
    assert len(slow.seen) <= 12  # Inductor's own timer takes over 20


def test_every_trial_starts_from_the_callers_values_and_leaves_them_alone():
    launchers, x, total = [Launcher(100), Launcher(110)], torch.full((1,), 5.0), torch.full((1,), 7.0)

    with tt.patch_inductor():
        kernel_tuner(launchers).autotune_to_one_config(x, total)

    assert {seen for each in launchers for seen in each.seen} == {(5, 0)}
    assert (x.item(), total.item()) == (5, 0)


@pytest.mark.parametrize(("custom", "winner"), [(False, 1), (True, 0)])
def test_inductors_rule_on_spills_still_holds(custom, winner):
    launchers = [Launcher(50, n_spills=100), Launcher(3000)]
    tuner = kernel_tuner(launchers, custom)

    with tt.patch_inductor():
        tuner.autotune_to_one_config(torch.zeros(1), torch.zeros(1))

    assert tuner.launchers == [launchers[winner]]


def test_templates_are_timed_in_milliseconds_while_loaded_and_a_failure_costs_only_its_choice():
    choices = [Choice(0), Choice(3000), Choice(300)]

    with tt.patch_inductor():
        timings = timings_of(choices)

    broken, slow, fast = (timings[each] for each in choices)
    assert broken == math.inf and 0.3 <= fast < 3 <= slow < math.inf and type(fast) is float
    assert not any(each.bmreq.loaded or "cleanup_run_fn" in vars(each.bmreq) for each in choices)


@pytest.mark.skipif(not hasattr(benchmarker, "benchmark_gpu_with_cuda_graph"), reason="this torch has no such timer")
def test_choices_that_ask_for_a_cuda_graph_are_raced_too():
    choices = [
        Choice(micros, lambda launch: benchmarker.benchmark_gpu_with_cuda_graph(launch)) for micros in (3000, 300)
    ]

    with tt.patch_inductor():
        slow, fast = map(timings_of(choices).get, choices)

    assert 0.3 <= fast < 3 <= slow


def test_where_inductor_reworks_a_time_that_it_got_from_us_it_warns_and_times_by_itself():
    choices = [Choice(micros, lambda launch: benchmarker.benchmark_cpu(launch, 1, 10) / 1) for micros in (3000, 300)]

    with tt.patch_inductor(), pytest.warns(tt.TuningWarning, match="times them in a new way"):
        slow, fast = map(timings_of(choices).get, choices)

    assert 0.3 <= fast < 3 <= slow


def test_a_patch_that_inductors_timing_passes_by_is_undone_with_a_warning(monkeypatch):
    monkeypatch.setattr(type(benchmarker), "benchmark", lambda *_, **__: 1.0)
    before = patchable_state()

    with pytest.warns(tt.TuningWarning, match="does not go through our patch"), tt.patch_inductor():
        assert patchable_state() == before


def test_inductor_times_by_itself_where_memory_is_too_short_for_a_race(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("truetune.devices.torch.memory.TorchMemory.allocate", refuse)
    tuner = kernel_tuner([Launcher(3000), fast := Launcher(100)])

    with tt.patch_inductor():
        tuner.autotune_to_one_config(torch.zeros(1), torch.zeros(1))

    assert tuner.launchers == [fast]


def test_it_undoes_itself_after_an_error_and_in_any_order():
    before = patchable_state()

    with pytest.raises(KeyError), tt.patch_inductor():
        assert patchable_state() != before
        raise KeyError
    first, second = tt.patch_inductor(), tt.patch_inductor()
    first.close()
    still_patched = patchable_state() != before
    second.close()

    assert still_patched and patchable_state() == before


@pytest.mark.parametrize(
    ("owner", "name"), [(CachingAutotuner, "bench"), (AlgorithmSelectorCache, "benchmark_choices")]
)
def test_on_a_torch_whose_names_have_moved_it_says_so_and_changes_nothing(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    before = patchable_state()

    with pytest.warns(tt.TuningWarning, match=f"keeps its own timer.*{owner.__name__}.{name}"), tt.patch_inductor():
        assert patchable_state() == before


@pytest.fixture
def fresh_inductor(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("Inductor's own timer ran")

    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", refuse)
    torch.compiler.reset()
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1), torch.no_grad():
        yield


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.add = triton.autotune(configs("BLOCK", 64, 1024), key=["n"])(kernels.add)

    def forward(self, x, weight):
        y = torch.relu(x @ weight).cumsum(0).sin()
        out = torch.empty_like(y)
        self.add[blocks_of(y.numel())](out, y, y, y.numel())
        return out.cos()


@gpu
@pytest.mark.parametrize("how", ["compile", "export"])
def test_generated_kernels_user_kernels_and_templates_are_raced(fresh_inductor, tmp_path, how):
    model, inputs = Model(), (rand(512, 64) / 64, rand(64, 1024))
    options = {"max_autotune": True, "test_configs.max_mm_configs": 3}

    with tt.patch_inductor(), tt.audit() as audit:
        if how == "compile":
            output = torch.compile(model, options=options, fullgraph=True)(*inputs)
        else:
            program, path = torch.export.export(model, inputs, strict=True), str(tmp_path / "model.pt2")
            torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)
            output = torch._inductor.aoti_load_package(path)(*inputs)

    torch.testing.assert_close(output, model(*inputs), atol=1e-2, rtol=1e-2)
    assert {pick.kind for pick in audit.picks} >= {"generated", "user", "template"}


@gpu
def test_coordinate_descent_is_timed_and_audited_on_a_kernel_that_updates_in_place(fresh_inductor):
    x = torch.zeros(2**20, device="cuda")

    with tt.patch_inductor(), tt.audit() as audit:
        torch.compile(lambda x: x.add_(1), options={"coordinate_descent_tuning": True})(x)

    assert x.unique().tolist() == [1]
    assert "descent" in {pick.kind for pick in audit.picks}


@gpu
def test_one_callable_is_timed_as_inductor_asks(fresh_inductor):
    clear = torch.empty(2**28, dtype=torch.uint8, device="cuda").zero_

    with tt.patch_inductor():
        one, every = benchmarker.benchmark_gpu(clear, unknown=1), benchmarker.benchmark_gpu(clear, return_mode="all")
        with torch._inductor.config.patch(deterministic=True), pytest.raises(RuntimeError, match="deterministic"):
            benchmarker.benchmark_gpu(clear)

    assert 0.01 < one < 10 and min(every) == pytest.approx(one, rel=0.5)
