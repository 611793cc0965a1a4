"""Files in KernelBench's form, and the weights of modules."""

import json

import pytest
from jobs import written
from stores import run

import truetune as tt

torch = pytest.importorskip("torch")

MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

class {name}(nn.Module):
    def __init__(self, n):
        super().__init__()
        {made}
    def forward(self, x, gain):
        return {body}

def get_inputs(): return [torch.randn(16, 32), 2.0]
def get_init_inputs(): return [32]
"""
LAYERS = "self.mix, self.norm = nn.Linear(n, n), nn.LayerNorm(n)"
PLAIN = "gain * self.norm(self.mix(x)) * 2"


@pytest.fixture
def judged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def judged(made, body, *flags, name="ModelNew", old=(LAYERS, PLAIN)):
        written(tmp_path / "problem.py", MODEL.format(name="Model", made=old[0], body=old[1]))
        written(tmp_path / "solution.py", MODEL.format(name=name, made=made, body=body))
        done = run("compare", "problem.py", "solution.py", "--json", *flags)
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        return done.exit_code, result["trials"][-1]["detail"] or result["checked"]

    return judged


def test_a_solution_may_fold_a_scale_into_its_own_weights(judged):
    made = f"{LAYERS}; self.norm.weight.mul_(2); self.norm.bias.mul_(2)"

    status, said = judged(made, "gain * self.norm(self.mix(x))")

    assert status == 0 and said.startswith("with its own weights"), said


def test_a_solution_that_draws_otherwise_gets_the_old_weights_by_order_and_shape(judged):
    made = "self.w, self.b, self.g, self.s = (nn.Parameter(torch.randn(s)) for s in ((n, n), n, n, n))"

    status, said = judged(made, "2 * gain * F.layer_norm(F.linear(x, self.w, self.b), (32,), self.g, self.s)")

    assert status == 0 and said.startswith("with the old model's weights"), said


def test_a_solution_that_ignores_a_norms_shift_is_wrong(judged):
    status, said = judged(LAYERS, "2 * gain * F.layer_norm(self.mix(x), (32,), self.norm.weight)")

    assert status == 1 and "differ" in said, said
    assert "old model's weights" not in said  # it has those already, so it gets no second try


def test_a_copy_of_the_old_model_is_no_solution(judged):
    status, said = judged(LAYERS, PLAIN, name="Model")

    assert status == 1 and "does not define ModelNew" in said, said


def test_the_flags_choose_the_type_and_the_mode_and_let_inputs_be_overwritten(judged):
    old = "self.norm = nn.BatchNorm1d(n)", "self.norm(x * gain)"
    made = "self.norm = nn.BatchNorm1d(n); torch.backends.mha.set_fastpath_enabled(False)"
    holds = "x.dtype == torch.bfloat16 and not self.training and not torch.backends.mha.get_fastpath_enabled()"
    flags = "--precision", "bf16", "--eval", "--overwrite-inputs"

    assert judged(made, f"self.norm(x.mul_(gain)) if {holds} else x", *flags, old=old)[0] == 0


def test_a_wrong_gradient_of_a_weight_is_seen_with_the_backward(judged):
    body = "2 * gain * F.layer_norm(self.mix(x), (32,), self.norm.weight.detach(), self.norm.bias)"

    status, said = judged(LAYERS, body, "--backward")

    assert status == 1 and "norm.weight" in said, said


def test_a_rewrite_that_ignores_the_shift_of_a_module_argument_is_wrong():
    norm = torch.nn.LayerNorm(32).requires_grad_(False)

    result = tt.compare(
        lambda x, norm: norm(x),
        lambda x, norm: torch.nn.functional.layer_norm(x, (32,), norm.weight),
        arguments=lambda: {"x": torch.linspace(-1, 1, 128).view(4, 32), "norm": norm},
    )

    assert result.verdict == "wrong" and not norm.bias.any()
