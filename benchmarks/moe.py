"""A server's MoE table on a GPU. Usage: moe.py [table] [serial] [growth]

`table` and `serial` need vLLM, or SGLang with MOE_SERVER=sglang.
"""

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


def the_server():
    import layer
    import servers

    return servers.SERVERS[SERVER](layer.Layer())


def entries_in(folder):
    """Return what the server runs for each size if it is started with this folder. It reads a table only once."""
    import layer

    server = the_server()
    os.environ[server.variable] = folder
    server.keep_shipped_tables()
    return {size: server.entry_today(size) for size in layer.TOKENS}


def tuned_table(folder, seed):
    start, flags = (
        time.perf_counter(),
        ["--seed", str(seed), "--db", f"{folder}/{seed}.db", "--folder", f"{folder}/{seed}"],
    )
    subprocess.run([sys.executable, EXAMPLES / "moe/server.py", SERVER, *flags], env=caches_in(folder), check=True)
    return time.perf_counter() - start


def call_of(entry, given):
    server = the_server()
    return lambda: server.run(entry, **given)


def serial_seconds(configs, gpu):
    """Return what each config costs a serial loop. Processes compile side by side, but time one at a time."""
    import layer
    from triton.runtime.errors import OutOfResources
    from triton.testing import do_bench

    cases, spent = [layer.Layer().arguments(size, 0) for size in layer.TOKENS], []
    call_of(the_server().entry_of(layer.SPACE.default), cases[-1])()  # a long loop pays for its start only once
    for config in configs:
        start, calls = time.perf_counter(), []
        for call in (call_of(the_server().entry_of(config), given) for given in cases):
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


def profiled(entries, given):
    """Return the op's time with each entry: the sum of its kernels by the profiler, with a cold L2 cache."""
    import torch

    from truetune.integrations.audit.profiler import device_activity

    flush, calls = torch.zeros(64 << 20, dtype=torch.int16, device="cuda"), [call_of(each, given) for each in entries]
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
        print(f"cold: {tuned_table(folder, 0):.1f} s (target 75)", flush=True)
        os.environ["TRITON_CACHE_DIR"] = caches_in(folder)["TRITON_CACHE_DIR"]
        with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
            ours, shipped = pool.map(entries_in, [f"{folder}/0", f"{folder}/shipped"])
        times = {size: profiled([ours[size], shipped[size]], layer.Layer().arguments(size, 0)) for size in ours}
    ratios = {size: round(own / theirs, 3) for size, (own, theirs) in times.items()}
    changed = [size for size in ours if ours[size] != shipped[size]]
    print(f"our time over the shipped table's: mean {fmean(ratios.values()):.3f}, worst {max(ratios.values())}", end="")
    print(f" (target 1.02); {ratios}; the entries for {changed} changed")


def serial():
    compiling, timing = serial_loop()
    print(f"a serial loop, from {SAMPLE} configs: {compiling:.0f} s compiling and {timing:.0f} s timing")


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
    run_works([table, serial, growth])
