"""`tt.Function` and `tt.compare` on a GPU."""

import time

import pytest
from jobs import first_is_default, statuses

import truetune as tt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

CYCLES = 200_000  # about 0.1 ms
_streams = {}


def arguments(seed=0):
    return {"x": torch.randn(1 << 16, generator=torch.Generator().manual_seed(seed)).cuda()}


def busy(x, turns=1):
    for _ in range(turns):
        torch.cuda._sleep(CYCLES)
    return x.sin()


def op(x, HOW):
    if HOW == "on another stream":
        with torch.cuda.stream(_streams.get(0) or _streams.setdefault(0, torch.cuda.Stream())):
            return busy(x, 3)
    if HOW == "slow on the host":
        time.sleep(0.003)
    if HOW == "faults":
        x[torch.full((1,), 1 << 30, device="cuda")] += 0
    if HOW == "returns freed memory":
        return torch.empty_like(x)
    y = busy(x, 1 if HOW == "slow on the host" else 2)
    if HOW == "waits":
        y[0].item()
        time.sleep(0.001)
    return y


def test_the_time_is_the_devices_over_all_streams_unless_the_function_waits():
    hows = ["plain", "on another stream", "slow on the host", "waits", "returns freed memory", "faults"]

    result = tt.tune(tt.Job(tt.Function(op), first_is_default({"HOW": hows}), arguments=arguments))

    assert list(statuses(result, "HOW").values()) == ["ok"] * 4 + ["unwritten", "crashed"], result.trials
    scores = [trial.score for trial in result.trials]
    assert scores[1:3] == pytest.approx([2 / 3, 2], rel=0.1) and scores[3] < 0.25
    assert result.best == {"HOW": "slow on the host"}
    assert any("timed by the clock" in warning for warning in result.warnings)
    assert "unmapped memory on both sides" in result.checked


def test_lines_that_are_marked_to_stay_in_l2_gain_nothing():
    pytest.importorskip("triton")
    from triton_kernels import copy_with_policy

    def copying(policy):
        def copy(x):
            copy_with_policy[(len(x) // 1024,)](y := torch.empty_like(x), x, policy)
            return y

        return copy

    result = tt.compare(copying(""), copying("evict_last"), arguments={"x": torch.rand(1 << 21, device="cuda")})

    assert result.trials[1].status == "ok" and result.speedup < 1.1
