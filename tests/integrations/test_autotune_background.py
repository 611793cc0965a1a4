"""`background=True`: a new key runs at once, and is tuned during later calls."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import triton_kernels as kernels
from jobs import statuses, written
from triton_kernels import DEVICE, N, added, blocks_of, configs, rand, timed, torch, triton, tuned, until_tuned

import truetune as tt
from truetune.integrations.triton.background import Background

gpu = pytest.mark.gpu
pytestmark = pytest.mark.usefixtures("kernel_db")


@pytest.fixture(autouse=True)
def _no_tuning_is_left():
    yield
    while tuning := Background.running:
        tuning.lend()


def test_a_new_key_runs_the_default_at_once_then_the_checked_pick_and_each_call_counts_once():
    kernel = tt.autotune(key=["n"], background=True, **timed({256: 3, 512: 1, 1024: 2}))(kernels.increment)
    x, used = rand(N).round(), []

    calls = until_tuned(kernel, lambda: (kernel[blocks_of(N)](x, N), used.append(kernel.best_config.kwargs["BLOCK"])))

    assert used == [256] * (calls - 1) + [512] and calls > 2
    assert torch.equal(x, rand(N).round() + calls) and kernel.result.verified == "agreement"


def test_another_key_starts_from_the_first_config_and_a_stored_pick_runs_at_once():
    def tuner():
        return tt.autotune(key=["n"], background=True, **timed({256: 3, 512: 1}))(kernels.add)

    first, second = tuner(), tuner()
    until_tuned(first, lambda: added(first, 512))

    assert until_tuned(second, lambda: added(second, 512)) == 1
    assert added(second, 300) and (second.best_config.kwargs, len(second.cache)) == ({"BLOCK": 256}, 1)
    until_tuned(second, lambda: added(second, 300))


def test_a_wrong_config_never_serves_a_call_though_the_caller_changes_its_tensors():
    kernel, x = tt.autotune(key=[], background=True, **timed({512: 3, 1024: 2, 64: 1}))(kernels.faulty), rand(N)

    def call():
        kernel[blocks_of(N)](out := torch.zeros_like(x), x.add_(1), N)
        assert torch.equal(out, x)

    with pytest.warns(tt.TuningWarning, match="1 wrong"):
        until_tuned(kernel, call)

    assert statuses(kernel.result, "BLOCK") == {512: "ok", 1024: "ok", 64: "wrong"}


@pytest.mark.parametrize("how", ["environment", "patch"])
def test_plain_kernels_take_turns_and_all_get_their_picks(monkeypatch, how):
    monkeypatch.setenv("TRUETUNE_BACKGROUND", str(int(how == "environment")))
    first, second = (triton.autotune(configs("BLOCK", 512, 1024), ["n"])(e) for e in (kernels.add, kernels.faulty))

    def step():
        assert added(first)
        second[blocks_of(N)](rand(N), rand(N), N)

    with tt.patch_triton(background=how == "patch" or None):
        step()
        assert not first.cache and not second.cache
        until_tuned(second, step)
        step()

    assert first.result.verified == second.result.verified == "agreement"


def test_nothing_is_launched_between_calls():
    launches = []
    counting = triton.heuristics({"y": lambda named: launches.append(named["warmup"])})(kernels.add)
    kernel = tuned(counting, 512, 1024, background=True)

    def call():
        kernel[blocks_of(N)](rand(N), rand(N), n=N)
        before = launches.count(False)
        time.sleep(0.002)
        assert launches.count(False) == before

    assert until_tuned(kernel, call) < launches.count(False)


def test_a_table_of_pointers_is_tuned_on_copies():
    kernel, x = tuned(kernels.through_table, 512, 1024, background=True), rand(N).round()

    calls = until_tuned(kernel, lambda: kernel[blocks_of(N)](torch.tensor([x.data_ptr()], device=DEVICE), N))

    assert calls > 1 and torch.equal(x, rand(N).round() + calls) and kernel.result.verified == "agreement"


def test_a_kernel_that_cannot_be_copied_is_tuned_by_time_in_one_later_call():
    kernel, x = tuned(kernels.at_address, 512, 1024, background=True, strict=False), rand(N).round()

    with pytest.warns(tt.TuningWarning, match="unverified"):
        calls = until_tuned(kernel, lambda: kernel[blocks_of(N)](x.data_ptr(), N))

    assert torch.equal(x, rand(N).round() + calls)


@gpu
def test_a_graph_that_is_captured_meanwhile_holds_only_the_callers_launches():
    kernel, x = tuned(kernels.increment, 128, 256, 512, 1024, background=True), rand(N).round()

    def call_and_capture():
        kernel[blocks_of(N)](x, N)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel[blocks_of(N)](x, N)
            time.sleep(0.005)
        graph.replay()

    calls = until_tuned(kernel, call_and_capture)

    assert torch.equal(x, rand(N).round() + 2 * calls)


def test_exit_does_not_wait_for_a_tuning(tmp_path):
    body = f"""
        import sys, time; sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from triton_kernels import *
        kernel = tt.autotune(configs("BLOCK", *(2**bits for bits in range(10, 16))), [], background=True)(add)
        assert added(kernel) and added(kernel) and not kernel.cache
    """

    done = subprocess.run([sys.executable, written(tmp_path / "run.py", body)], capture_output=True, timeout=100)

    assert (done.returncode, done.stderr) == (0, b"")
