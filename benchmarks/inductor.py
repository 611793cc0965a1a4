"""Inductor's picks with its own timer and with ours, idle and under load. Usage: inductor.py [MODEL ...]

Every run compiles with max-autotune and Inductor's caches empty; all share Triton's cache of compiled kernels. The
busy processes run whenever Inductor times, and are stopped while it compiles, which they would only slow.
"""

import os
import signal
import time
import uuid
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, partialmethod
from statistics import median
from unittest.mock import patch

import torch
import triton
from harness.commands import caches_in, run_parts, scratch
from jobs.triton_cases import half, int4_case
from torch import nn
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._inductor.utils import clear_caches

import truetune as tt
from truetune.integrations.audit.load import busy_host
from truetune.integrations.audit.profiler import device_activity

OPTIONS = {"max_autotune": True, "fx_graph_cache": False, "autotune_local_cache": False, "compile_threads": 1}
BUSY_PER_CORE = 4


class Meter:
    """Wakes the busy processes around each timing, and adds up the timings that belong to no pick."""

    def __init__(self, spinners):
        self._spinners, self._inside, self.other_s = spinners, False, 0.0

    def _around(self, original, counts, *args, **kwargs):
        if self._inside:
            return original(*args, **kwargs)
        self._inside = True
        signal_all(self._spinners, signal.SIGCONT)
        time.sleep(0.02)
        start = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            self.other_s += counts * (time.perf_counter() - start)
            self._inside = False
            signal_all(self._spinners, signal.SIGSTOP)

    @contextmanager
    def installed(self):
        all_configs = partial(self._around, CachingAutotuner.benchmark_all_configs, False)
        choices = partial(self._around, AlgorithmSelectorCache.benchmark_choices, False)
        with (
            patch.object(
                CachingAutotuner, "benchmark_all_configs", partialmethod(lambda *a, **k: all_configs(*a, **k))
            ),
            patch.object(AlgorithmSelectorCache, "benchmark_choices", choices),
            patch.object(benchmarker, "benchmark_gpu", partial(self._around, benchmarker.benchmark_gpu, True)),
        ):
            yield


def signal_all(spinners, number):
    for spinner in spinners:
        spinner.send_signal(number)


def device_seconds(compiled, inputs, calls=20):
    def run():
        for _ in range(calls):
            compiled(*inputs)

    return median(sum(seconds for _, seconds in device_activity(inputs[0].device, run)) / calls for _ in range(3))


def compile_once(model, inputs, side, spinners):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{FOLDER}/{uuid.uuid4()}"
    clear_caches()
    torch.compiler.reset()
    compiled, meter = torch.compile(model, options=OPTIONS, fullgraph=True), Meter(spinners)
    with tt.patch_inductor() if side == "ours" else nullcontext(), tt.audit() as audit, meter.installed():
        output = compiled(*inputs).float()
    return audit, sum(pick.seconds for pick in audit.picks) + meter.other_s, output, device_seconds(compiled, inputs)


@torch.no_grad()
def compare(name, model, inputs):
    for state, spinners in (("idle", []), ("loaded", SPINNERS)):
        stock, ours = (compile_once(model, inputs, side, spinners) for side in ("stock", "ours"))
        for side, (audit, seconds, _, model_s) in (("stock", stock), ("ours", ours)):
            summary, worst = str(audit).splitlines()[:2]
            print(f"{name}, {state}, {side}: timing {seconds:.3f} s, model {model_s * 1e6:.1f} us; {summary}")
            if audit.worst_regret > 1.03:
                print(f"    {worst[:400]}")
        error = ((ours[2] - stock[2]).norm() / stock[2].norm()).item()
        print(
            f"  => {stock[1] / ours[1]:.1f} times less timing; model {ours[3] / stock[3]:.3f}x; error {error:.1e}",
            flush=True,
        )


def mlp(tokens, first, second, third):
    layers = nn.Linear(first, second), nn.GELU(), nn.Linear(second, third), nn.LayerNorm(third), nn.GELU()
    return nn.Sequential(*layers).cuda().half(), [half(tokens, first)]


def large_mlp():
    compare("large MLP", *mlp(4096, 512, 1536, 3072))


def small_mlp():
    compare("small MLP", *mlp(64, 256, 768, 1536))


@torch.no_grad()
def unaudited():
    """Stock's picks in a process that no profiler has yet slowed."""
    model, inputs = mlp(64, 256, 768, 1536)
    compiled = torch.compile(model, options=OPTIONS, fullgraph=True)
    compiled(*inputs)
    print(f"small MLP, idle, stock, with no audit: model {device_seconds(compiled, inputs) * 1e6:.1f} us")


class Block(nn.Module):
    def __init__(self, width=1024, heads=16):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer():
    compare("transformer block", Block().cuda().half(), [half(4, 512, 1024)])


def int4_gemm():
    case = int4_case()
    kernel = triton.autotune(case.configs, case.key)(triton.jit(case.function))
    _, *inputs, m, n, k = case.arguments

    def model(a, packed, scales):
        c = torch.empty((m, n), dtype=a.dtype, device=a.device)
        kernel[lambda meta: (triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"]))](c, a, packed, scales, m, n, k)
        return c

    compare("int4 GEMM", model, inputs)


if __name__ == "__main__":
    with ExitStack() as stack:
        FOLDER, SPINNERS = stack.enter_context(scratch()), stack.enter_context(busy_host(BUSY_PER_CORE))
        os.environ.update(caches_in(FOLDER))
        torch._functorch.config.enable_autograd_cache = False
        signal_all(SPINNERS, signal.SIGSTOP)
        run_parts([unaudited, small_mlp, large_mlp, transformer, int4_gemm])
