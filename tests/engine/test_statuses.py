"""Each way a variant can go wrong costs that variant alone, on both backends."""

import os
import resource

import pytest
from jobs import KERNELS, doubling_job, statuses, waiting_job, written

import truetune as tt

FAULTS = {
    0: ("ok", ""),
    1: ("build_failed", "this config is not supported"),
    2: ("launch_failed", {"c": "missing_function", "cuda": "refused"}),
    3: ("crashed", {"c": "segmentation fault", "cuda": "illegal memory access"}),
    4: ("crashed", {"c": "giving up", "cuda": "assert"}),
    5: ("timeout", "ran past the limit"),
    6: ("screened", {"c": "bytes of stack", "cuda": "2,048 threads"}),
    7: ("unwritten", "512 of 1,024 elements of y were never written, starting at y[512]"),
    8: ("wrong", "1 of 1,024 elements of y differ, starting at y[5]"),
    9: ("out_of_bounds", "past the end of y, at element 1,024 of 1,024"),
    10: ("out_of_bounds", "before the start of y, at element -1"),
    11: ("modified_input", "x[3]"),
    12: ("unstable", "varies between launches"),
    13: ("wrong", "pass zeros as tt.InOut"),
    14: ("wrong", "outside its arrays"),
    15: ("ok", ""),
    16: ("crashed", {"c": "exit status 0", "cuda": "the device stopped it"}),
    17: ("crashed", {"c": "SIGILL", "cuda": "misaligned"}),
}


def faulty(backend):
    if backend == "c":
        return tt.CKernel(KERNELS / "faults.c", "twice")
    return tt.CudaKernel(KERNELS / "faults.cu", "twice", grid=4, block=lambda MODE: 2048 if MODE == 6 else 256)


@pytest.fixture(scope="module", params=["c", pytest.param("cuda", marks=pytest.mark.gpu)])
def tuned(request):
    """The stack gets a limit, since NVRTC lifts it in a process where a build has ended in a fatal error."""
    resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    return request.param, tt.tune(doubling_job(faulty(request.param), {"MODE": list(FAULTS)}))


@pytest.mark.parametrize("mode", FAULTS)
def test_each_fault_gets_its_status_and_reason(tuned, mode):
    backend, result = tuned
    status, reason = FAULTS[mode]

    (trial,) = [trial for trial in result.trials if trial.config["MODE"] == mode]

    assert trial.status == status, trial.detail
    assert (reason if isinstance(reason, str) else reason[backend]) in trial.detail
    assert (trial.score is None) == (status != "ok")


def test_no_faulty_variant_is_picked(tuned):
    _, result = tuned

    assert (result.best, result.verdict, result.verified) == ({"MODE": 0}, "keep_default", "reference")


def test_without_a_reference_the_defaults_output_judges_even_after_a_crash():
    result = tt.tune(doubling_job(faulty("c"), {"MODE": [0, 3, 8, 15]}, reference=None))

    assert statuses(result, "MODE") == {0: "ok", 3: "crashed", 8: "wrong", 15: "ok"}
    assert result.verified == "default"


def test_without_a_default_the_first_two_that_agree_judge():
    result = tt.tune(doubling_job(faulty("c"), tt.Space({"MODE": [7, 8, 0, 15]}), reference=None))

    assert statuses(result, "MODE") == {7: "unwritten", 8: "wrong", 0: "ok", 15: "ok"}
    assert result.verified == "agreement"
    assert any("MODE=0" in warning for warning in result.warnings)


def test_configs_that_all_disagree_give_no_pick():
    result = tt.tune(doubling_job(faulty("c"), tt.Space({"MODE": [8, 0]}), reference=None))

    assert (result.verdict, result.best) == ("none", None)
    assert "MODE=0 disagrees" in result.trials[0].detail


def test_a_lone_config_is_not_called_verified():
    result = tt.tune(doubling_job(faulty("c"), tt.Space({"MODE": [3, 8]}), reference=None))

    assert (result.best, result.verified) == ({"MODE": 8}, "none")


def test_a_failed_default_gives_the_fastest_that_passed():
    result = tt.tune(doubling_job(faulty("c"), {"MODE": [8, 0, 15]}))

    assert (result.verdict, result.best, result.speedup) == ("default_failed", {"MODE": 0}, None)


@pytest.mark.long
def test_a_compiler_that_hangs_costs_one_variant(tmp_path, monkeypatch):
    monkeypatch.setattr("truetune.toolchain.outside._LIMIT_S", 2)
    os.mkfifo(tmp_path / "never")
    text = f'#if MICROS == 2\n#include "{tmp_path}/never"\n#endif\n' + (KERNELS / "wait.c").read_text()
    job = doubling_job(tt.CKernel(written(tmp_path / "k.c", text), "twice"), {"MICROS": [1, 2, 3]})

    result = tt.tune(job, trial_timeout=1)

    assert statuses(result, "MICROS") == {1: "ok", 2: "timeout", 3: "ok"}
    assert "compiler" in result.trials[1].detail


@pytest.mark.parametrize(
    ("fault", "status"),
    [("__builtin_trap()", "crashed"), ("y[0] = -1", "unstable"), ("for (;;) now()", "timeout")],
)
def test_a_fault_that_waits_until_after_the_first_check_is_still_caught(fault, status):
    late = f"-DEXTRA=static int count; if (MICROS == 10 && ++count > 2) {fault}"

    result = tt.tune(waiting_job([2000, 10, 500], flags=[late]))

    assert statuses(result, "MICROS") == {2000: "ok", 10: status, 500: "ok"}
    assert result.best == {"MICROS": 500}
