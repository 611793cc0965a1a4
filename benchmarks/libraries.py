"""Two libraries' operators, forward and backward, under Triton's tuner and under `tt.patch_triton()`.

Needs fla-core and liger-kernel. Usage: libraries.py ours|triton [OPERATOR ...]

The named tuner goes first, with an empty compile cache. Then each tunes again, with every config already compiled.
"""

import gc
import os
import sys
import time
import uuid
import warnings
from contextlib import nullcontext

import torch
import triton
from harness import caches_in, scratch

import truetune as tt


def normal(*shape, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).bfloat16().requires_grad_()


def gla():
    from fla.ops.gla import chunk_gla

    gate = torch.nn.functional.logsigmoid(normal(2, 1000, 4, 64)).detach().requires_grad_()
    return lambda *each: chunk_gla(*each)[0], [*(normal(2, 1000, 4, 64) for _ in "qkv"), gate]


def delta_rule():
    from fla.ops.delta_rule import chunk_delta_rule

    beta = normal(2, 1000, 4).sigmoid().detach().requires_grad_()
    inputs = [*(normal(2, 1000, 4, 64) for _ in "qkv"), beta]
    return lambda *each: chunk_delta_rule(*each, use_qk_l2norm_in_kernel=True)[0], inputs


def dyt():
    from liger_kernel.ops.dyt import LigerDyTFunction

    return LigerDyTFunction.apply, [normal(2048, 4096), normal(1), normal(4096), normal(4096)]


def mlp():
    from liger_kernel.ops.mlp import LigerMLPFunction

    weights = [normal(*shape, scale=0.03) for shape in ((2048, 1024), (2048, 1024), (1024, 2048))]
    return LigerMLPFunction.apply, [normal(2, 512, 1024), *weights]


def run(side, operator, inputs):
    """Return the seconds of a first forward and backward pass, its results, and the warnings of the tuner."""
    for each in gc.get_objects():
        if issubclass(type(each), triton.runtime.Autotuner):
            each.cache.clear()
            each.cache_results = False
            vars(each).pop("_truetune", None)
    os.environ["TRUETUNE_DB"] = f"{os.environ['TRUETUNE_CACHE_DIR']}/{uuid.uuid4()}.db"
    with tt.patch_triton() if side == "ours" else nullcontext(), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        start = time.perf_counter()
        output = operator(*inputs)
        gradients = torch.autograd.grad(output, inputs, output.detach().cos())
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    return seconds, [output, *gradients], [str(each.message) for each in said if each.category is tt.TuningWarning]


def main(first, *names):
    for make in [each for each in (dyt, mlp, gla, delta_rule) if not names or each.__name__ in names]:
        torch.manual_seed(0)
        operator, inputs = make()
        cold, _, said = run(first, operator, inputs)
        print(f"{make.__name__}: {first} cold {cold:.1f} s", *said, sep="\n", flush=True)
        (theirs, expected, _), (ours, results, alarms) = (run(side, operator, inputs) for side in ("triton", "ours"))
        error = max(
            ((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(results, expected, strict=True)
        )
        print(f"  compiled: Triton {theirs:.2f} s and ours {ours:.2f} s")
        print(f"  results differ by {error:.1e} at most; {len(alarms)} warnings", *alarms, sep="\n", flush=True)


if __name__ == "__main__":
    with scratch() as folder:
        os.environ.update(caches_in(folder))
        main(*sys.argv[1:])
