"""Other people's kernels under `tt.patch_triton()` and under Triton's tuner: outputs, alarms and the picks' times.

Usage: libraries.py [--tutorials FOLDER] [--compile] [--quick] [WORK ...]

It needs fla-core and liger-kernel, and for the tutorials the folder python/tutorials of Triton's repository. With
`--compile` it only runs ours, to fill Triton's cache. With `--quick`, Triton's tuner times each config for 3 ms in
place of 125. A pick is also compared with the best of all its configs, which no tuner can beat.
"""

import argparse
import gc
import io
import math
import os
import runpy
import time
import warnings
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

import torch
import triton
from harness.commands import scratch

import truetune as tt
from truetune.integrations.triton.state import STATE


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    return (scale * torch.randn(shape, device="cuda")).to(dtype).requires_grad_()


def with_gradients(operator, *inputs):
    output = operator(*inputs)
    return [output, *torch.autograd.grad(output, inputs, output.detach().cos())]


def gla():
    from fla.ops.gla import chunk_gla

    gate = torch.nn.functional.logsigmoid(normal(2, 1000, 4, 64)).detach().requires_grad_()
    return with_gradients(lambda *each: chunk_gla(*each)[0], *(normal(2, 1000, 4, 64) for _ in "qkv"), gate)


def delta_rule():
    from fla.ops.delta_rule import chunk_delta_rule

    beta = normal(2, 1000, 4).sigmoid().detach().requires_grad_()
    inputs = [*(normal(2, 1000, 4, 64) for _ in "qkv"), beta]
    return with_gradients(lambda *each: chunk_delta_rule(*each, use_qk_l2norm_in_kernel=True)[0], *inputs)


def dyt():
    from liger_kernel.ops.dyt import LigerDyTFunction

    return with_gradients(LigerDyTFunction.apply, normal(2048, 4096), normal(1), normal(4096), normal(4096))


def mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    weights = [normal(*shape, scale=0.03) for shape in ((2048, 1024), (2048, 1024), (1024, 2048))]
    return with_gradients(LigerMLPFunction.apply, normal(2, 512, 1024), *weights)


def attention(defined):
    half = partial(normal, 2, 8, 1024, 64, scale=0.5, dtype=torch.float16)
    return with_gradients(lambda *each: defined["attention"](*each, True, 0.5, False), half(), half(), half())


def persistent(defined):
    a, b = (normal(4096, 512, dtype=torch.float16).detach() for _ in "ab")
    plain = [defined[name](a, b.T) for name in ("matmul", "matmul_persistent")]
    described = "matmul_tma", "matmul_tma_persistent", "matmul_descriptor_persistent"
    return plain + [defined[name](a, b, False) for name in described]


def tutorial(path):
    """Run a tutorial without its plots, and return the tensors that it leaves. Two run nothing unless asked."""
    triton.testing.Mark.run = lambda *_, **__: None
    with redirect_stdout(io.StringIO()) as printed:
        defined = runpy.run_path(str(path), run_name="tutorial")
    assert "differ\n" not in printed.getvalue(), printed.getvalue()
    values = [each for value in defined.values() for each in (value if isinstance(value, list) else [value])]
    left = [each for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()]
    return left + {"06": attention, "09": persistent}.get(path.name[:2], lambda _: [])(defined)


def run(side, work, audited):
    """Return the seconds of a first run, its results, the tuner's warnings, and the picks."""
    for each in gc.get_objects():
        if issubclass(type(each), triton.runtime.Autotuner):
            each.cache.clear()
            each.cache_results = False
            vars(each).pop(STATE, None)
    torch.manual_seed(0)
    with (
        scratch() as folder,
        tt.patch_triton() if side == "ours" else nullcontext(),
        tt.audit() if audited else nullcontext() as audit,
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        os.environ["TRUETUNE_DB"], start = f"{folder}/picks.db", time.perf_counter()
        results = work()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    return seconds, results, [str(each.message) for each in said if each.category is tt.TuningWarning], audit


def compare(name, work):
    (_, results, alarms, ours), (_, expected, _, theirs) = run("ours", work, True), run("triton", work, True)
    pairs = [(a.float(), b.float()) for a, b in zip(results, expected, strict=True)]
    errors = [((a - b).norm() / b.norm()).item() for a, b in pairs if not torch.equal(a, b)]
    error = torch.tensor([0.0, *errors]).max().item()  # unlike Python's, this maximum keeps a NaN
    print(f"{name}: {len(pairs)} results differ by {error:.1e} at most; {len(alarms)} warnings", *alarms, sep="\n")
    for mine in ours.picks:
        other = next((each for each in theirs.picks if each.name == mine.name), None)
        seconds = mine.times[mine.pick]
        said = f"  {mine.name}, of {mine.candidates}: {1e6 * seconds:.2f} us, {mine.regret:.3f} times the best"
        if other:
            theirs.picks.remove(other)
            said += f"; Triton's pick takes {1e6 * mine.times.get(other.pick, math.nan):.2f} us"
        print(said, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*")
    parser.add_argument("--tutorials", type=Path)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--quick", action="store_true")
    given = parser.parse_args()
    works = {each.__name__: each for each in (dyt, mlp, gla, delta_rule)}
    paths = sorted(given.tutorials.glob("[01][0-9]-*.py"))[:10] if given.tutorials else []
    works |= {path.name[:2]: partial(tutorial, path) for path in paths}
    if given.quick:
        triton.testing.do_bench = partial(triton.testing.do_bench, warmup=1, rep=2)
    for name in given.works or works:
        if given.compile:
            seconds, _, alarms, _ = run("ours", works[name], audited=False)
            print(f"{name}: {seconds:.1f} s; {len(alarms)} warnings", *alarms, sep="\n", flush=True)
        else:
            compare(name, works[name])


if __name__ == "__main__":
    main()
