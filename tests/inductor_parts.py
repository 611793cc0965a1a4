"""Inductor's own tuners, around candidates that wait for a known time on the CPU."""

import time

from triton_kernels import torch, triton

# isort: split
from torch._inductor.ir import ChoiceCaller
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache, AutotuneArgs


def wait(micros):
    end = time.perf_counter() + micros / 1e6
    while time.perf_counter() < end:
        pass


class Launcher:
    n_regs = shared = 0
    cache_hash = ""

    def __init__(self, micros, n_spills=0):
        self.config, self.n_spills, self.seen = triton.Config({"MICROS": micros}), n_spills, []

    def __call__(self, x, total, stream):
        self.seen.append((x.item(), total.item()))
        x += 1
        total += 1
        wait(self.config.kwargs["MICROS"])


def _kernel(x, total):
    pass


def kernel_tuner(launchers, custom=False):
    """Return a tuner for a kernel that updates `x` in place and adds to `total`, which starts at zero."""
    tuner = CachingAutotuner(
        triton.JITFunction(_kernel),
        {"device": DeviceProperties("cpu", 0, 1, ""), "signature": {}},
        [each.config for each in launchers],
        save_cache_hook=None,
        mutated_arg_names=["x"],
        optimize_mem=False,
        heuristic_type=HeuristicType.POINTWISE,
        inductor_meta={"kernel_name": "waiting"},
        custom_kernel=custom,
        reset_to_zero_arg_names=["total"],
    )
    tuner.launchers = list(launchers)
    return tuner


class Request:
    loaded = False

    def cleanup_run_fn(self):
        self.loaded = False


class Choice(ChoiceCaller):
    """Like a template, it can launch only between its loading and its clean-up."""

    def __init__(self, micros, timer=lambda launch: benchmarker.benchmark_cpu(launch, warmup=1, rep=10)):
        super().__init__(f"triton_mm_{micros}", [], None, "")
        self.micros, self.bmreq, self.timer = micros, Request(), timer

    def launch(self):
        assert self.bmreq.loaded
        if not self.micros:
            raise RuntimeError("too many resources")
        wait(self.micros)

    def benchmark(self, *args, out):
        self.bmreq.loaded = True
        try:
            return self.timer(self.launch)
        finally:
            self.bmreq.cleanup_run_fn()


def timings_of(choices):
    inputs, out = [torch.ones(2, 3), torch.ones(3, 4)], torch.ones(2, 4)
    return AlgorithmSelectorCache.benchmark_choices(choices, AutotuneArgs.from_choice_args(inputs, inputs, out, out))
