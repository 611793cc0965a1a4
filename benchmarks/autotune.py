"""`tt.autotune` beside `triton.autotune`. Usage: autotune.py [picks] [host] [lengths]

All runs share one process, in which each tuner has first tuned another kernel. Each run gets a new `triton.jit`
function and an empty store.
"""

import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, product
from random import Random
from statistics import median

import torch
import triton
from harness.commands import run_parts, scratch
from harness.launches import device_durations
from jobs.triton_cases import CASES, silu_case

import truetune as tt
from truetune.core.patching import replaced
from truetune.devices.cuda.context import gpu_for
from truetune.devices.cuda.timer import GatedTimer
from truetune.devices.torch.devices import describe
from truetune.integrations.audit.load import busy_host

FOLDER = scratch()
RUNS, BUSY_PER_CORE = 10, 4


def first_call_of(tuner, case, kernel=None):
    """Return the seconds of a first call, and the tuned kernel."""
    os.environ["TRUETUNE_DB"] = f"{FOLDER.name}/{uuid.uuid4()}.db"
    tuned = tuner(case.configs, case.key)(kernel or triton.jit(case.function))
    torch.cuda.synchronize()
    start = time.perf_counter()
    tuned[case.grid](*case.arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start, tuned


def use_cache(name):
    os.environ["TRITON_CACHE_DIR"] = f"{FOLDER.name}/{name}"


@cache
def start_both():
    os.environ["TRUETUNE_CACHE_DIR"] = f"{FOLDER.name}/truetune"
    use_cache("start")
    case = silu_case(1000)
    case = case._replace(configs=case.configs[:2])
    first_call_of(triton.autotune, case)
    first_call_of(tt.autotune, case)
    print(torch.cuda.get_device_name())


def true_times(case, kernel, tuned):
    working = [config for config in case.configs if tuned.configs_timings[config][0] < float("inf")]
    launches = [partial(kernel[case.grid], *case.arguments, **config.all_kwargs()) for config in working]
    return dict(zip(working, device_durations(launches, kernel.__name__, 40), strict=True))


def graph_times(case, kernel, configs, launches=20):
    """Time without CUPTI: a graph of many launches, each after a flush of L2, less one of the flushes alone."""
    flush, graphs = torch.empty(128 << 20, dtype=torch.uint8, device="cuda"), {}
    for config in (None, *configs):
        graphs[config] = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graphs[config].capture_begin()
            for _ in range(launches):
                flush.zero_()
                if config:
                    kernel[case.grid](*case.arguments, **config.all_kwargs())
            graphs[config].capture_end()
    samples = {config: [] for config in graphs}
    for _ in range(31):
        for config, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # so that the timed one is queued before the device reaches it
            start.record(), graph.replay(), end.record(), end.synchronize()
            samples[config].append(start.elapsed_time(end) / 1e3 / launches)
    return {config: median(samples[config]) - median(samples[None]) for config in configs}


@contextmanager
def coarse_events(step_s=2e-6):
    """Round every reading of events, as some GPUs do."""
    exact, seen = GatedTimer._seconds, gpu_for(describe(torch.device("cuda", 0))).events_seen
    with replaced(GatedTimer, "_seconds", staticmethod(lambda *events: round(exact(*events) / step_s) * step_s)):
        seen.clear()
        yield
    seen.clear()


def picks():
    start_both()
    cases, chosen = {}, {}
    for name, make in CASES.items():
        use_cache(f"ours {name}")
        case = make()
        kernel = triton.jit(case.function)
        runs = [first_call_of(tt.autotune, case, kernel)[1] for _ in range(RUNS)]
        assert not any(trial.status == "wrong" for run in runs for trial in run.result.trials)
        cases[name], chosen[name, "idle"] = (case, kernel, runs[0]), [run.best_config for run in runs]
    with busy_host(BUSY_PER_CORE):
        for name, (case, kernel, _) in cases.items():
            chosen[name, "busy"] = [first_call_of(tt.autotune, case, kernel)[1].best_config for _ in range(RUNS)]
        case, kernel, _ = cases["SiLU"]
        chosen["SiLU", "busy, Triton's"] = [first_call_of(triton.autotune, case, kernel)[1].best_config]
    with coarse_events():
        for name, (case, kernel, _) in cases.items():
            chosen[name, "2 us events"] = [first_call_of(tt.autotune, case, kernel)[1].best_config for _ in range(RUNS)]
    totals = Counter()
    for name, (case, kernel, tuned) in cases.items():
        by_profiler = true_times(case, kernel, tuned)
        picked = {state: configs for (of, state), configs in chosen.items() if of == name}
        rivals = {*sorted(by_profiler, key=by_profiler.get)[:4], *chain(*picked.values())}
        for method, times in {"the profiler": by_profiler, "graphs": graph_times(case, kernel, rivals)}.items():
            best, parts = min(times.values()), []
            for state, configs in picked.items():
                close = sum(times[each] <= max(1.03 * best, best + 1e-7) for each in configs)
                parts.append(f"{state} {close}/{len(configs)} ({max(map(times.get, configs)) / best:.3f}x)")
                totals[state, method] += close
            print(f"{name} ({tuned.result.timer}), by {method}, {best * 1e6:.2f} us: {', '.join(parts)}", flush=True)
    print("; ".join(f"{state}, by {method}: {count}" for (state, method), count in totals.items()))


def launch_seconds(kernel, case):
    start = time.perf_counter()
    for _ in range(500):
        kernel[case.grid](*case.arguments)
    seconds = (time.perf_counter() - start) / 500
    torch.cuda.synchronize()
    return seconds


def host():
    start_both()
    case = silu_case(1000)
    case = case._replace(configs=case.configs[:2])
    kernels = {"Triton": first_call_of(triton.autotune, case)[1], "ours": first_call_of(tt.autotune, case)[1]}
    picks = f"{FOLDER.name}/picks.json"
    subprocess.run([sys.executable, "-m", "truetune", "export", os.environ["TRUETUNE_DB"], "-o", picks], check=True)
    os.environ["TRUETUNE_TUNE"] = "0"
    kernels["ours with shipped picks"] = first_call_of(partial(tt.autotune, picks=picks), case)[1]
    rounds = [[launch_seconds(each, case) for each in kernels.values()] for _ in range(30)]
    del os.environ["TRUETUNE_TUNE"]
    best = dict(zip(kernels, map(min, zip(*rounds, strict=True)), strict=True))
    for name, seconds in best.items():
        print(f"host time for each call, {name}: {seconds * 1e6:.2f} us, {seconds / best['Triton']:.3f} times Triton's")


def lengths():
    """Call 1,000 lengths under one key. Both tuners have compiled and tuned before the clock starts."""
    start_both()
    case = silu_case()._replace(key=[])
    (y, x, n), function = case.arguments, triton.jit(case.function)
    for config, length in product(case.configs, (1, 16, 17)):  # Triton compiles for each of these apart
        function.warmup(y, x, length, grid=(1,), **config.all_kwargs())
    for name, sizes in {"1 to 1,000": range(1, 1001), "up to 2^20": Random(0).sample(range(1, n), 1000)}.items():
        seconds = []
        for tuner in triton.autotune, tt.autotune:
            kernel, start = first_call_of(tuner, case, function)[1], time.perf_counter()
            for size in sizes:
                kernel[partial(blocks_for, size)](y[:size], x[:size], size)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        print(f"lengths {name}: Triton {seconds[0]:.3f} s, ours {seconds[1]:.3f} s")


def blocks_for(size, meta):
    return (triton.cdiv(size, meta["BLOCK"]),)


if __name__ == "__main__":
    run_parts([host, lengths, picks])
