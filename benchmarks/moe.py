"""A server's MoE table on a GPU. Usage: moe.py [table] [growth]

`table` needs vLLM, or SGLang with MOE_SERVER=sglang.
"""

import json
import os
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import fmean, median

from harness import EXAMPLES, HERE, caches_in, run_works, scratch

sys.path.insert(0, str(EXAMPLES / "moe"))
SERVER = os.environ.get("MOE_SERVER", "vllm")
SAMPLE, SAMPLERS = 25, 9  # configs that the serial loop really runs, and the processes that share them


def tuned_table(folder, seed):
    import server

    variable, start = server.VARIABLES[SERVER], time.perf_counter()
    command = [sys.executable, EXAMPLES / "moe/server.py", SERVER, "--seed", str(seed), "--db", f"{folder}/{seed}.db"]
    subprocess.run(command, env=caches_in(folder) | {variable: f"{folder}/{seed}"}, check=True)
    wall, os.environ[variable] = time.perf_counter() - start, f"{folder}/{seed}"
    table = json.loads(server.table_path(SERVER, server.Layer(), None).read_text())
    del os.environ[variable]
    return wall, table


def call_of(config, given):
    import server

    return lambda: getattr(server, f"run_{SERVER}")(config, **given, fp8={})


def serial_seconds(configs, gpu):
    """Return what each config costs a serial loop. Processes compile side by side, but time one at a time."""
    import layer
    from triton.runtime.errors import OutOfResources
    from triton.testing import do_bench

    cases, spent = [layer.Layer().arguments(size, 0) for size in layer.TOKENS], []
    call_of(layer.SPACE.default, cases[-1])()  # a long loop pays for its start only once
    for config in configs:
        start, calls = time.perf_counter(), []
        for call in (call_of(config, given) for given in cases):
            try:
                call()
                calls.append(call)
            except OutOfResources:
                continue
        compiling = time.perf_counter() - start
        with gpu:
            start = time.perf_counter()
            for call in calls:
                do_bench(call, warmup=5, rep=20)
            spent.append((compiling, time.perf_counter() - start))
    return spent


def serial_loop():
    import layer

    sample, context = random.Random(0).sample(list(layer.SPACE), SAMPLE), get_context("spawn")
    with scratch() as folder, context.Manager() as manager, ProcessPoolExecutor(SAMPLERS, context) as pool:
        os.environ["TRITON_CACHE_DIR"], shares = folder, [sample[first::SAMPLERS] for first in range(SAMPLERS)]
        spent = [each for part in pool.map(serial_seconds, shares, [manager.Lock()] * SAMPLERS) for each in part]
    return [layer.SPACE.size * fmean(part) for part in zip(*spent, strict=True)]


def profiled(configs, given):
    """Return the op's time with each config: the sum of its kernels by the profiler, with a cold L2 cache."""
    import torch

    from truetune.integrations.audit.profiler import device_activity

    flush, calls = torch.zeros(64 << 20, dtype=torch.int16, device="cuda"), [call_of(each, given) for each in configs]
    turns = [random.Random(turn).sample(range(len(calls)), len(calls)) for turn in range(25)]
    order, times = [index for turn in turns for index in turn], []
    for call in calls:
        call()
    work = lambda: [(flush.bitwise_not_(), calls[index]()) for index in order]  # noqa: E731
    for name, seconds in device_activity(flush.device, work):
        times += [0.0] if "bitwise_not" in name else [times.pop() + seconds]
    return [median(t for t, each in zip(times, order, strict=True) if each == index) for index in range(len(calls))]


def table():
    import layer

    with scratch() as folder:
        (wall, first), (again, second) = tuned_table(folder, 0), tuned_table(folder, 1)
        print(f"cold: {wall:.1f} s (target 90); another seed, with the first one's caches: {again:.1f} s")
        os.environ["TRITON_CACHE_DIR"] = caches_in(folder)["TRITON_CACHE_DIR"]
        times = {
            size: profiled([first[size], second[size], None], layer.Layer().arguments(int(size), 0)) for size in first
        }
    ratios = {size: round(ours / shipped, 3) for size, (ours, _, shipped) in times.items()}
    print(
        f"our time over the shipped table's: mean {fmean(ratios.values()):.3f}, worst {max(ratios.values())}; {ratios}"
    )
    print(f"the second seed's: {[round(other / shipped, 3) for _, other, shipped in times.values()]}")
    apart, differing = fmean(abs(a / b - 1) for a, b, _ in times.values()), sum(first[e] != second[e] for e in first)
    print(
        f"the two seeds are {apart:.1%} apart on average (target 2%); {differing} of {len(first)} entries differ",
        flush=True,
    )
    compiling, timing = serial_loop()
    print(f"a serial loop, from {SAMPLE} configs: {compiling:.0f} s compiling and {timing:.0f} s timing; ", end="")
    print(f"{(compiling + timing) / wall:.0f} times ours (target 60)")


def tune_shapes(count):
    import numpy as np

    import truetune as tt

    values = np.random.default_rng(0).random(1 << 20, np.float32)
    job = tt.Job(
        tt.CudaKernel(HERE / "jobs/equal.cu", "smooth", grid=lambda n, TAG: -(-n // TAG), block=lambda TAG: TAG),
        tt.Space({"TAG": range(64, 1025, 64)}, default={"TAG": 64}),
        workloads={"n": np.geomspace(1 << 12, 1 << 20, count).astype(int)},
        arguments=lambda n: {"y": tt.Out(values[:n]), "x": values[:n], "n": np.int32(n)},
        each=True,
    )
    start, result = time.perf_counter(), tt.tune(job)
    assert len(result.picks) == count and result.is_picked
    peaks = (resource.getrusage(who).ru_maxrss >> 10 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter() - start, sum(peaks)


def growth():
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        (few_s, few_mb), (many_s, many_mb) = pool.map(tune_shapes, [20, 200])
    print(f"20 shapes: {few_s:.1f} s, {few_mb} MB; 200: {many_s:.1f} s, {many_mb} MB (tuner and worker). ", end="")
    print(f"Ratios {many_s / few_s:.1f} and {many_mb / few_mb:.1f} (target 10 at most)")


if __name__ == "__main__":
    run_works([table, growth])
