"""`tt.audit` and the pytest plugin."""

import subprocess
import sys
from pathlib import Path

import pytest
import triton_kernels as kernels
from inductor_parts import Choice, Launcher, benchmarker, kernel_tuner, timings_of
from jobs import KERNELS, doubling_job, waiting_job, written
from triton_kernels import DEVICE, blocks_of, configs, rand, torch, triton

import truetune as tt
from truetune.integrations.audit.load import busy_host
from truetune.integrations.audit.record import Audit, AuditedPick

gpu = pytest.mark.gpu
N = 2**11 if DEVICE == "cpu" else 2**22


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_DB", str(tmp_path / "t.db"))


def readings(*milliseconds):
    """Return a `do_bench` that reads what it is told to."""
    left = list(milliseconds)
    return lambda call, quantiles: (call(), [left.pop(0)] * 3)[1]


def test_the_summary_has_the_worst_and_mean_regret_and_the_fastest_time_in_ticks():
    audit = Audit()
    audit.picks += [
        AuditedPick("triton", "near", "a", {"a": 6e-6, "b": 5e-6}, 1e-6, 0.0),
        AuditedPick("template", "far", "a", {"a": 30e-6, "b": 9e-6, "c": 50e-6}, 1e-6, 0.0),
    ]

    assert (audit.worst_regret, audit.mean_regret, audit.fastest_ticks) == pytest.approx((3, 2, 5))
    assert [pick.candidates for pick in audit.picks] == [2, 3]
    assert str(audit).splitlines()[0] == "2 picks: worst regret 3.000, mean 2.000; the fastest kernel takes 5 ticks"


@pytest.mark.parametrize(("told", "picked"), [((1, 2), "BLOCK=16 "), ((2, 1), "BLOCK=1024 ")])
def test_tritons_pick_is_judged_whatever_its_own_timer_read(told, picked):
    kernel = triton.autotune(configs("BLOCK", 16, 1024), ["n"], do_bench=readings(*told))(kernels.add)
    x, out = rand(N), torch.zeros(N, device=DEVICE)

    with tt.audit() as audit:
        for _ in range(2):
            kernel[blocks_of(N)](out, x, x, N)

    (pick,) = audit.picks
    assert (pick.kind, pick.name, pick.candidates) == ("triton", "add", 2)
    assert pick.pick.startswith(picked) and pick.best.startswith("BLOCK=1024 ")
    assert pick.regret > 2 if told[0] == 1 else pick.regret == 1


@pytest.mark.parametrize("patched", [False, True])
def test_our_decorators_pick_is_audited_without_touching_live_tensors(patched):
    kernel = (triton if patched else tt).autotune(configs("BLOCK", 512, 1024), ["n"])(kernels.increment)
    x = torch.zeros(N, device=DEVICE)

    with tt.audit() as audit, tt.patch_triton():
        kernel[blocks_of(N)](x, N)

    assert [(pick.kind, pick.name, pick.candidates) for pick in audit.picks] == [("truetune", "increment", 2)]
    assert x.unique().tolist() == [1]


@pytest.mark.filterwarnings("ignore:.*unverified")
@pytest.mark.parametrize("in_table", [True, False])
def test_an_audit_leaves_alone_a_tensor_that_is_passed_by_address(in_table):
    kernel, x = kernels.tuned(kernels.through_table if in_table else kernels.at_address, 512, 1024), rand(1024)

    with tt.audit() as audit:
        kernel[blocks_of(1024)](torch.tensor([x.data_ptr()], device=DEVICE) if in_table else x.data_ptr(), 1024)

    assert torch.equal(x, rand(1024) + 1) and len(audit.picks) == in_table


def test_a_jobs_pick_is_timed_afresh_and_nested_audits_both_see_it_once():
    with tt.audit() as outer, tt.audit() as inner:
        tt.tune(waiting_job([900, 300]))
    tt.tune(waiting_job([900, 300]))

    (pick,) = outer.picks
    assert inner.picks == [pick] and (pick.kind, pick.pick, pick.regret) == ("truetune", "MICROS=300", 1)
    assert pick.times == pytest.approx({"MICROS=900": 900e-6, "MICROS=300": 300e-6})


def test_a_timer_that_ranks_backwards_shows_as_regret_in_inductors_picks(monkeypatch):
    told = iter([1, 2, 1, 2])
    monkeypatch.setattr(type(benchmarker), "benchmark_cpu", lambda self, launch, **_: launch() or next(told))

    with tt.audit() as audit:
        kernel_tuner([Launcher(3000), Launcher(200)], custom=True).autotune_to_one_config(
            torch.zeros(1), torch.zeros(1)
        )
        timings_of([Choice(3000), Choice(200), Choice(0)])

    found = [(pick.kind, pick.name, pick.candidates, pick.regret > 3) for pick in audit.picks]
    assert found == [("user", "waiting", 2, True), ("template", "mm(2x3, 3x4)", 2, True)]


@pytest.mark.parametrize("order", [1, -1])
def test_raced_picks_are_audited_whichever_starts_first(order):
    first, second = [tt.audit, tt.patch_inductor][::order]

    with first() as one, second() as other:
        kernel_tuner([Launcher(3000), Launcher(200)]).autotune_to_one_config(torch.zeros(1), torch.zeros(1))
        timings_of([Choice(3000), Choice(200)])

    audit = one if order == 1 else other
    assert [(pick.kind, pick.regret) for pick in audit.picks] == [("generated", 1), ("template", 1)]


@gpu
@pytest.mark.parametrize("cache", ["cold", "hot"])
def test_a_cuda_jobs_pick_is_timed_by_the_profiler(cache):
    kernel = tt.CudaKernel(KERNELS / "faults.cu", "twice", grid=lambda B: 1024 // B, block=lambda B: B)
    job = doubling_job(kernel, {"B": [32, 256], "MODE": [0]}, cache=cache)

    with tt.audit() as audit:
        result = tt.tune(job)

    (pick,) = audit.picks
    assert pick.candidates == 2 and pick.times[pick.pick] == pytest.approx(result.times[""], abs=1e-6)


def test_the_load_ends_with_its_block():
    with busy_host(1) as spinners:
        assert spinners and all(each.poll() is None for each in spinners)

    assert all(each.poll() is not None for each in spinners)


USERS_TESTS = """
    import os
    from integrations.test_audit import *

    def add(*told):
        x = rand(N)
        kernel = triton.autotune(configs("BLOCK", 16, 1024), ["n"], do_bench=readings(*told))(kernels.add)
        kernel[blocks_of(N)](x.clone(), x, x, N)

    def check_good(tuning_audit): add(2, 1)
    def check_bad(tuning_audit): add(1, 2)
    def check_idle(tuning_audit): pass

    @pytest.mark.tuning_audit(max_regret=1e6)
    def check_lenient(tuning_audit): add(1, 2)

    @pytest.mark.tuning_audit(regret=2)
    def check_misspelt(tuning_audit): pass

    @pytest.mark.tuning_audit(busy=True)
    def check_busy(tuning_audit):
        assert len(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()) >= 4
        tuning_audit.picks.append(AuditedPick("triton", "at once", "a", {"a": 1, "b": 1}, 0, 0))

    def check_strict():
        x = rand(1024)
        tt.autotune(configs("OFFSET", 0, 512), key=[])(kernels.add_half)[(1,)](x.clone(), x, x)
"""


@pytest.mark.long
def test_the_plugin_fails_a_test_for_a_poor_pick_for_no_pick_and_for_a_wrong_output(tmp_path):
    written(tmp_path / "test_user.py", USERS_TESTS)
    settings = ["python_functions=check_", f"pythonpath={Path(__file__).parents[1]}"]
    flags = ["-v", "--truetune-strict", *(f"-o{each}" for each in settings)]

    said = subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=tmp_path, capture_output=True, text=True).stdout

    outcomes = dict(
        line.partition("::check_")[2].split()[:2] for line in said.splitlines() if line.startswith("test_user.py::")
    )
    assert outcomes == {
        **dict.fromkeys(["good", "lenient", "busy"], "PASSED"),
        **dict.fromkeys(["bad", "idle", "strict"], "FAILED"),
        "misspelt": "ERROR",
    }, said
    assert all(each in said for each in ("regret is over 1.05", "no tuner made a pick", "configs fail their check"))
