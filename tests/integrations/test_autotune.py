"""`@tt.autotune` as a drop-in for `triton.autotune`."""

import gc
import json
import logging
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton_kernels as kernels
from jobs import cli, statuses, written
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, tl, torch, triton, tuned

import truetune as tt
from truetune.core.notices import Kind, Notice

gpu = pytest.mark.gpu
pytestmark = pytest.mark.usefixtures("kernel_db")


def test_two_configs_that_each_write_half_leave_one_launchs_work_and_a_warning_if_not_strict():
    kernel = tt.autotune(configs("OFFSET", 0, 512), key=[], strict=False)(kernels.add_half)
    x, out = rand(N), torch.zeros(N, device=DEVICE)

    with pytest.warns(tt.TuningWarning, match=r"(?s)OFFSET=0 .*OFFSET=512 .*1,024 of 1,024 elements of out differ"):
        kernel[(1,)](out, x, x)

    assert torch.equal(out[:512], 2 * x[:512]) and not out[512:].any()


@pytest.mark.parametrize("how", ["argument", "environment"])
def test_strict_mode_raises_also_for_a_stored_tuning(monkeypatch, how):
    monkeypatch.setenv("TRUETUNE_STRICT", "1" if how == "environment" else "")
    x, out = rand(N), torch.zeros(N, device=DEVICE)

    for _ in range(2):
        kernel = tuned(kernels.faulty, 128, 512, 64, strict=how == "argument" or None)
        with pytest.raises(tt.TuningError, match="BLOCK=64"):
            kernel[blocks_of(N)](out, x, N)

    assert not out.any()


def test_updates_in_place_and_atomics_have_the_effect_of_one_launch():
    x, total = torch.zeros(N, device=DEVICE), torch.full((1,), 5.0, device=DEVICE)

    tuned(kernels.increment)[blocks_of(N)](x, N)
    tuned(kernels.accumulate)[blocks_of(N)](total, x, N)

    assert (x.unique().tolist(), total.item()) == ([1], 5 + N)


@pytest.mark.parametrize("blocks", [(64, 256, 512), (256, 64, 512), (256, 512, 64)])
def test_a_tile_too_small_for_the_grid_is_never_picked(blocks):
    kernel = tuned(kernels.add, *blocks)

    with pytest.warns(tt.TuningWarning, match="BLOCK=64 .*768 of 1,024 elements of out unwritten"):
        assert added(kernel, grid=(4,))

    assert statuses(kernel.result, "BLOCK")[64] == "unwritten"


def test_small_tiles_that_agree_with_each_other_do_not_outvote_whole_ones():
    small = [triton.Config({"BLOCK": 64}, num_warps=warps) for warps in (1, 2, 4)]
    kernel = tt.autotune([*small, *configs("BLOCK", 256, 512)], ["n"])(kernels.increment)
    x = torch.zeros(N, device=DEVICE)

    with pytest.warns(tt.TuningWarning, match="3 unwritten"):
        kernel[(4,)](x, N)

    assert x.unique().tolist() == [1]


@pytest.mark.parametrize("blocks", [(64, 128, 512), (128, 512, 64)])
def test_a_config_with_wrong_values_is_outvoted_even_if_the_output_holds_the_answer(blocks):
    kernel, x = tuned(kernels.faulty, *blocks), rand(N)
    out = x.clone()

    with pytest.warns(tt.TuningWarning, match="1 wrong"):
        kernel[blocks_of(N)](out, x, N)

    assert statuses(kernel.result, "BLOCK") == {64: "wrong", 128: "ok", 512: "ok"}
    assert torch.equal(out, x)


def test_a_reference_settles_what_agreement_cannot():
    kernel, x = tuned(kernels.faulty, 64, 128, reference=lambda x: {"out": x}), rand(N)

    with pytest.warns(tt.TuningWarning, match="BLOCK=64"):
        kernel[blocks_of(N)](torch.empty_like(x), x, N)

    assert (kernel.best_config.kwargs, kernel.result.verified) == ({"BLOCK": 128}, "reference")


def test_a_masked_write_that_all_configs_share_is_no_alarm():
    x, out = rand(N), torch.full((N,), 7.0, device=DEVICE)

    tuned(kernels.add)[blocks_of(N)](out, x, None, 700)

    assert torch.equal(out[:700], x[:700]) and out[700:].unique().tolist() == [7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=gpu)])
def test_tilings_that_round_differently_and_split_k_are_no_alarm(dtype):
    tilings = [triton.Config({"STEP": step, "SPLIT": split}) for step in (16, 64) for split in (1, 4)]
    kernel = tt.autotune(tilings, [], reset_to_zero=["c"])(kernels.matmul)
    a, b, c = rand(64, 512, dtype=dtype), rand(512, 64, dtype=dtype), rand(64, 64, dtype=dtype)

    kernel[lambda meta: (meta["SPLIT"],)](c, a, b, 64, 512)

    assert {trial.status for trial in kernel.result.trials} == {"ok"}
    torch.testing.assert_close(c.double(), a.double() @ b.double(), atol=1, rtol=0.02)


@triton.jit
def weighted_mean(out, scores, values, BLOCK: tl.constexpr):
    """As in attention, each block's weights are scaled by the greatest score so far, and then rounded to fp8."""
    top, total, mixed = tl.full((16, 1), -1e9, tl.float32), tl.zeros((16,), tl.float32), tl.zeros((16,), tl.float32)
    for step in tl.static_range(64 // BLOCK):
        at = tl.arange(0, 16)[:, None] * 64 + step * BLOCK + tl.arange(0, BLOCK)
        higher = tl.maximum(top, tl.max(tl.load(scores + at), 1)[:, None])
        weights, fade = tl.exp(tl.load(scores + at) - higher), tl.sum(tl.exp(top - higher), 1)
        mixed = mixed * fade + tl.sum(weights.to(tl.float8e5).to(tl.float32) * tl.load(values + at), 1)
        total, top = total * fade + tl.sum(weights, 1), higher
    tl.store(out + tl.arange(0, 16), mixed / total)


def test_a_rounding_to_fp8_inside_the_kernel_is_no_alarm():
    kernel = tuned(weighted_mean, 32, 64, key=[])

    kernel[(1,)](torch.empty(16, device=DEVICE), rand(16, 64), rand(1024))

    assert statuses(kernel.result, "BLOCK") == {32: "ok", 64: "ok"}


def test_a_sum_split_over_another_number_of_blocks_is_no_alarm_unless_part_is_missing():
    total, parts, x = torch.zeros(1, device=DEVICE), torch.zeros(8, device=DEVICE), torch.ones(N, device=DEVICE)

    tuned(kernels.partial_sums)[blocks_of(N)](total, parts, x, N)

    assert total.item() == parts.sum().item() == N
    with pytest.raises(tt.TuningError, match="parts differ"):
        tuned(kernels.partial_sums, scratch=["total"])[lambda meta: (2 + (meta["BLOCK"] == 128),)](total, parts, x, N)


def test_scratch_names_what_may_differ_between_configs():
    parts, x = torch.zeros(8, device=DEVICE), torch.ones(N, device=DEVICE)

    tuned(kernels.block_maxima, scratch=["parts"])[blocks_of(N)](parts, x, N)

    assert parts.max().item() == 1
    with pytest.raises(tt.TuningError, match=r"(?s)parts.*scratch="):
        tuned(kernels.block_maxima)[blocks_of(N)](torch.zeros_like(parts), x, N)


def test_strided_views_of_one_storage_give_the_result_of_one_plain_launch():
    ours, plain = rand(300, 3), rand(300, 3)
    kernel = tuned(kernels.strided_double)

    kernel[blocks_of(299)](ours[1:, 2], ours[1:, 0], 3, 3, 299)
    kernels.strided_double[(3,)](plain[1:, 2], plain[1:, 0], 3, 3, 299, BLOCK=128)

    assert torch.equal(ours, plain) and kernel.result.verified == "agreement"


def test_one_tensor_passed_twice_gives_the_result_of_one_plain_launch():
    x = rand(N)

    tuned(kernels.add)[blocks_of(N)](x, x, x, N)

    assert torch.equal(x, 2 * rand(N))


def test_tensor_descriptors_are_sized_by_each_configs_hook():
    from triton.tools.tensor_descriptor import TensorDescriptor

    def size(named):
        named["out"].block_shape = named["x"].block_shape = [named["BLOCK"], 32]

    x, out = rand(256, 32), torch.zeros(256, 32, device=DEVICE)
    kernel = tt.autotune(configs("BLOCK", 16, 64, pre_hook=size), [])(kernels.described_double)

    kernel[blocks_of(256)](*(TensorDescriptor.from_tensor(each, [1, 32]) for each in (out, x)))

    assert torch.equal(out, 2 * x) and kernel.result.verified == "agreement"


def test_a_config_that_does_not_compile_is_skipped_with_its_reason(caplog):
    kernel = tuned(kernels.add, 32, 128, 512)

    with caplog.at_level(logging.INFO, "truetune"):
        assert added(kernel)

    assert "skipped BLOCK=32" in caplog.text and "32 is not supported" in caplog.text
    assert kernel.configs_timings[kernel.configs[0]] == [float("inf")] * 3


def test_a_config_that_the_kernel_rules_out_is_skipped_quietly_when_its_trial_is_a_stored_one():
    first, again = (tuned(kernels.add, 32, 128, 512) for _ in range(2))

    assert added(first) and added(again)  # a warning would be an error

    assert not again.result.measured and statuses(again.result, "BLOCK")[32] == "build_failed"


def test_when_no_config_can_run_one_error_counts_the_causes_and_nothing_is_kept(kernel_db):
    with pytest.raises(tt.TuningError, match=r"(?s)none of its 2 configs can run \(2 build_failed\).*power of 2"):
        added(tuned(kernels.add, 32, 100))

    assert "add" not in cli("analyze", kernel_db, cwd=kernel_db.parent).stdout


@gpu
def test_a_config_that_is_out_of_resources_is_skipped_quietly():
    tilings = [triton.Config({"STEP": step, "SPLIT": 1}, num_stages=8) for step in (256, 16, 32)]
    kernel = tt.autotune(tilings, [])(kernels.matmul)

    kernel[(1,)](rand(64, 64), rand(64, 4096), rand(4096, 64), 64, 4096)

    assert statuses(kernel.result, "STEP") == {256: "screened", 16: "ok", 32: "ok"}
    assert "shared memory" in kernel.result.trials[0].detail


def test_a_key_that_names_no_argument_is_warned_of():
    with pytest.warns(tt.TuningWarning, match="key names size.*out, x, y, n, BLOCK"):
        tuned(kernels.add, key=["size"])


def test_the_patch_says_that_it_cannot_check_a_tuner_with_a_run_of_its_own():
    class ByTime(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            best = min(self.configs, key=lambda each: self._bench(*args, config=each, **kwargs))
            return self.fn.run(*args, **kwargs, **best.all_kwargs())

    class Passing(triton.runtime.Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    def made(kind):
        listed, timer = configs("BLOCK", 512, 1024), lambda launch, quantiles: [1.0] * 3
        return kind(kernels.add, kernels.add.arg_names, listed, [], None, None, do_bench=timer)

    with tt.patch_triton():
        assert added(made(Passing))
        with pytest.warns(tt.TuningWarning, match="add: its tuner, ByTime, has a run of its own") as said:
            assert added(made(ByTime)) and len(said) == 1
    with tt.patch_triton(strict=True), pytest.raises(tt.TuningError, match="has a run of its own"):
        added(made(ByTime))


def test_tritons_attributes_keep_their_meaning(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    kernel = tuned(kernels.add)

    assert added(kernel) and isinstance(kernel, triton.runtime.Autotuner)
    assert kernel.cache == {(N, *["torch.float32"] * 3): kernel.best_config}
    assert all(0 < low <= middle <= high for middle, low, high in map(kernel.configs_timings.get, kernel.configs))
    assert kernel.bench_time > 0 and "best config selected: BLOCK" in capsys.readouterr().out
    kernel.cache[7, *["torch.float32"] * 3] = chosen = triton.Config({"BLOCK": 8})
    assert added(kernel, 7) and kernel.best_config is chosen
    kernel.configs = configs("BLOCK", 16)
    assert added(kernel, 9) and kernel.best_config.kwargs == {"BLOCK": 16}


@pytest.mark.parametrize("name", ["BLOCK", "num_warps", "num_stages"])
def test_a_launch_that_sets_what_the_configs_set_is_refused_before_any_tuning(name):
    with pytest.raises(tt.InputError, match=f"Conflicting meta-parameters: {name}"):
        tuned(kernels.add)[(1,)](None, None, None, 1, **{name: 4})


def test_pruning_and_a_users_timer_decide_as_in_triton():
    def early(configs, named_args, **kwargs):
        return [config for config in configs if config.kwargs["BLOCK"] < kwargs["n"] and "x" in named_args]

    last = []
    pruning = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    noting = triton.heuristics({"y": lambda named: last.append(named["BLOCK"])})(kernels.add)

    def slower_when_larger(call, quantiles):
        call()
        return [last[-1]] * len(quantiles)

    kernel = tuned(noting, 64, 512, 256, 2048, prune_configs_by=pruning, do_bench=slower_when_larger)
    kernel[blocks_of(N)](rand(N), rand(N), n=N)

    assert statuses(kernel.result, "BLOCK") == {512: "ok", 256: "ok"}
    assert kernel.best_config.kwargs == {"BLOCK": 256}


def test_users_hooks_run_around_each_trial_and_do_not_hide_its_output():
    saved, calls = [], []

    def before(named, reset_only=False):
        calls.append(reset_only)
        saved.append(named["out"].clone())

    def after(named, exception):
        named["out"].copy_(saved.pop())

    kernel, x = tuned(kernels.faulty, 128, 512, 64, pre_hook=before, post_hook=after), rand(N)
    with pytest.warns(tt.TuningWarning, match="1 wrong"):
        kernel[blocks_of(N)](torch.zeros_like(x), x, N)

    assert (calls.count(True), calls[-1]) == (1, True)


def test_heuristics_nest_above_and_below():
    below = triton.heuristics({"y": lambda named: None})(kernels.add)
    kernel = triton.heuristics({"n": lambda named: named["x"].numel()})(tuned(below))
    x, out = rand(N), torch.zeros(N, device=DEVICE)

    kernel[blocks_of(N)](out, x)

    assert torch.equal(out, x)


@pytest.mark.long
def test_a_space_with_a_budget_and_buckets_starts_from_the_neighbours_pick():
    space = tt.Space({"BLOCK": [64, 128, 256, 512], "num_warps": [1, 2]}, default={"BLOCK": 64, "num_warps": 1})
    kernel = tt.autotune(space, ["n"], budget=4, bucket=["n"], strategy="random", seed=0)(kernels.add)

    assert added(kernel, 1000) and added(kernel, 600)
    first = kernel.result
    assert (len(kernel.cache), first.measured) == (1, 4)
    assert added(kernel, 2000)
    assert first.best in [trial.config for trial in kernel.result.trials[:2]]


def test_the_store_answers_a_repeat_and_only_a_repeat():
    def measured(*blocks, **options):
        kernel = tuned(kernels.add, *blocks)
        assert added(kernel, **options)
        return kernel.result.measured

    assert [measured(128, 256), measured(128, 256), measured(512, 128, 256)] == [2, 0, 1]
    assert measured(128, 256, dtype=torch.float16) == measured(128, 256, n=512) == 2


SCRIPT = """
    import json, torch, triton, triton.language as tl, truetune as tt
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: compiled.append(1)

    @triton.jit
    def step():
        return {step}

    @tt.autotune([triton.Config(dict(BLOCK=size)) for size in (32, 64, 128, 256, 512)], ["n"])
    @triton.jit
    def increment(x, n, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, tl.load(x + i) + step())

    x = torch.zeros(512, device="{device}")
    increment[lambda meta: (512 // meta["BLOCK"],)](x, 512)
    print(json.dumps([increment.result.measured, x.unique().tolist(), increment.best_config.kwargs, len(compiled)]))
"""


@pytest.mark.long
def test_two_ranks_tune_once_and_a_changed_callee_tunes_again(tmp_path):
    scripts = [
        written(tmp_path / f"{i}.py", SCRIPT.format(step=step, device=DEVICE)) for i, step in enumerate((1, 1, 2))
    ]

    ranks = [subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) for script in scripts]

    *pair, changed = [json.loads(rank.communicate()[0]) for rank in ranks]
    second, first = sorted(pair, key=lambda rank: rank[0])
    assert [each[:2] for each in (first, second, changed)] == [[5, [1]], [0, [1]], [5, [2]]]
    assert second[2] == first[2] and second[3] < 5  # it loads the pick, and those that show whether to fork


def test_two_threads_that_call_together_tune_once():
    kernel, arrays = tuned(kernels.increment), [torch.zeros(N, device=DEVICE) for _ in range(2)]

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda x: kernel[blocks_of(N)](x, N), arrays))

    assert [x.unique().tolist() for x in arrays] == [[1], [1]]
    assert (len(kernel.cache), kernel.result.measured) == (1, 2)


@gpu
@pytest.mark.parametrize("fits", [True, False])
def test_all_scratch_is_freed_whether_or_not_the_copies_fit(fits):
    x = torch.zeros(1 << 26, device="cuda")
    gc.collect()  # of earlier tests' tensors
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.0 if fits else (torch.cuda.memory_reserved() + 2 * x.nbytes) / total)
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            tuned(kernels.increment)[blocks_of(len(x))](x, len(x))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert torch.cuda.memory_allocated() == before
    assert (bool((x == 1).all()), any("too little" in str(each.message) for each in said)) == (True, not fits)


@gpu
def test_a_first_call_during_capture_keeps_the_graph_valid_and_a_later_call_tunes():
    kernel, x, graph = tuned(kernels.increment, 16, 2048), torch.zeros(N, device="cuda"), torch.cuda.CUDAGraph()

    with torch.cuda.graph(graph):
        kernel[blocks_of(N)](x, N)
    graph.replay()

    assert (x.unique().tolist(), kernel.result) == ([1], None)
    kernel[blocks_of(N)](x, N)
    assert (x.unique().tolist(), kernel.result.measured) == ([2], 2)


@gpu
def test_without_the_gate_torchs_events_and_memory_serve(monkeypatch):
    monkeypatch.setenv("TRUETUNE_TIMER", "events")
    kernel, x = tuned(kernels.faulty, 16, 64, 1024), rand(1 << 22)

    with pytest.warns(tt.TuningWarning, match="1 wrong"), torch.cuda.stream(torch.cuda.Stream()):
        kernel[blocks_of(len(x))](torch.empty_like(x), x, len(x))

    assert kernel.best_config.kwargs == {"BLOCK": 1024}
    assert 0 < kernel.result.tick < 2e-6


@gpu
def test_with_a_driver_too_old_for_our_kernels_torchs_events_serve_and_a_warning_says_why(monkeypatch):
    monkeypatch.setattr("truetune.devices.cuda.versions.driver_version", lambda: (11, 8))
    kernel = tuned(kernels.add, 16, 1024)

    with pytest.warns(tt.TuningWarning, match="plain events, since the NVIDIA driver is too old"):
        assert added(kernel, 1 << 22)

    assert kernel.best_config.kwargs == {"BLOCK": 1024}


@gpu
@pytest.mark.parametrize("how", ["wrapped", "left by Triton"])
def test_tritons_default_timer_gives_way_to_ours_wherever_it_hides(monkeypatch, how):
    def refuse(*_, **__):
        raise AssertionError("Triton's timer ran")

    def wrapper(call, quantiles):
        seen.append(triton.runtime.driver.active.get_benchmarker()(call, quantiles=quantiles))
        return seen[-1]

    monkeypatch.setattr(triton.testing, "do_bench", refuse)
    seen, kernel = [], tuned(kernels.add, 16, 1024, do_bench=wrapper if how == "wrapped" else None)
    assert kernel.do_bench in (wrapper, refuse)

    assert added(kernel, 1 << 22) and kernel.best_config.kwargs == {"BLOCK": 1024}
    assert bool(seen) == (how == "wrapped") and all(0 < low <= middle <= high for middle, low, high in seen)


@gpu
def test_torch_compile_accepts_it():
    kernel = tuned(kernels.add)

    @torch.compile(fullgraph=True)
    def doubled(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](out, x, x, N)
        return out

    assert torch.equal(doubled(rand(N)), 2 * rand(N))


@gpu
def test_with_isolate_a_config_that_faults_costs_only_itself():
    kernel, x = tuned(kernels.faulty, 128, 512, 256, isolate=True), rand(N)
    out = torch.zeros_like(x)

    with pytest.warns(tt.TuningWarning, match="1 crashed"):
        kernel[blocks_of(N)](out, x, N)

    assert torch.equal(out, x)


def test_isolate_sends_the_call_to_a_worker_and_leaves_one_launchs_work():
    x = torch.zeros(N, device=DEVICE)

    tuned(kernels.increment, isolate=True)[blocks_of(N)](x, N)

    assert x.unique().tolist() == [1]


@gpu
def test_without_isolate_a_fault_is_one_clear_error_and_the_next_run_skips_that_config(tmp_path):
    body = f"""
        import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from triton_kernels import *
        import truetune as tt
        tt.autotune(configs("BLOCK", 128, 512, 256), [])(faulty)[blocks_of(1024)](rand(1024), rand(1024), 1024)
    """
    script = written(tmp_path / "run.py", body)

    first, second = (subprocess.run([sys.executable, script], capture_output=True, text=True) for _ in range(2))

    assert first.returncode and "BLOCK=256" in first.stderr and "isolate=True" in first.stderr
    assert second.returncode == 0, second.stderr


def test_patch_triton_reaches_kernels_that_are_already_defined_and_can_be_undone():
    kernel, x = triton.autotune(configs("BLOCK", 128, 512), ["n"])(kernels.increment), torch.zeros(N, device=DEVICE)
    stock = triton.runtime.Autotuner.run

    with tt.patch_triton():
        kernel[blocks_of(N)](x, N)

    assert (x.unique().tolist(), triton.runtime.Autotuner.run) == ([1], stock)


@pytest.mark.parametrize(("blocks", "refused"), [((64, 128, 256), [256]), ((256, 64, 128), [])])
def test_a_config_may_narrow_its_types_only_as_far_as_the_first_does(blocks, refused):
    kernel, x = tuned(kernels.narrowing, *blocks), rand(N)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tt.TuningWarning)
        kernel[blocks_of(N)](torch.empty_like(x), x, N)

    assert [block for block, status in statuses(kernel.result, "BLOCK").items() if status != "ok"] == refused


def test_a_disturbed_device_is_warned_of(monkeypatch):
    noticed = [Notice(Kind.SHARED), Notice(Kind.THROTTLED)]
    monkeypatch.setattr("truetune.measure.runner.DeviceRunner.take_notices", lambda self: noticed)

    with pytest.raises(tt.TuningWarning, match="throttled"):  # `kernel_db` lets only the first pass
        added(tuned(kernels.add, 512, 1024))


@gpu
def test_loads_marked_evict_last_leave_nothing_in_the_cache():
    x = rand(1 << 22)

    def best_time(policy):
        kernel = tt.autotune(configs("POLICY", "", policy), key=[], db=":memory:")(kernels.block_sums)
        kernel[(1024,)](torch.empty(1024, device=DEVICE), x)
        return min(times[0] for times in kernel.configs_timings.values())

    assert best_time("evict_first") < best_time("evict_last") / 0.9
