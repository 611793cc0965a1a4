"""A server's MoE table on a GPU, beside the table that it ships. Usage: moe.py [table]

It needs vLLM, or SGLang with MOE_SERVER=sglang.
"""

import os
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import fmean, median

from harness.commands import EXAMPLES, caches_in, run_parts, scratch

sys.path.insert(0, str(EXAMPLES / "moe"))
SERVER = os.environ.get("MOE_SERVER", "vllm")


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


def tuned_table(folder):
    """Write the table to FOLDER/tuned, and return the wall time."""
    start, flags = time.perf_counter(), ["--seed", "0", "--db", f"{folder}/truetune.db", "--folder", f"{folder}/tuned"]
    subprocess.run([sys.executable, EXAMPLES / "moe/server.py", SERVER, *flags], env=caches_in(folder), check=True)
    return time.perf_counter() - start


def call_of(entry, given):
    server = the_server()
    return lambda: server.run(entry, **given)


def profiled(entries, given):
    """Return the op's time with each entry: the sum of its kernels by the profiler, with a cold L2 cache."""
    import torch

    from truetune.integrations.audit.profiler import device_activity

    flush, calls = torch.zeros(64 << 20, dtype=torch.int16, device="cuda"), [call_of(each, given) for each in entries]
    turns = [random.Random(turn).sample(range(len(calls)), len(calls)) for turn in range(25)]
    order, times = [index for turn in turns for index in turn], []
    for call in calls:
        call()

    def work():
        for index in order:
            flush.bitwise_not_()
            calls[index]()

    for name, seconds in device_activity(flush.device, work):
        if "bitwise_not" in name:  # a flush begins each call
            times.append(0.0)
        else:
            times[-1] += seconds
    return [median(t for t, each in zip(times, order, strict=True) if each == index) for index in range(len(calls))]


def table():
    import layer

    with scratch() as folder:
        print(f"cold: {tuned_table(folder):.1f} s (target 75)", flush=True)
        os.environ["TRITON_CACHE_DIR"] = caches_in(folder)["TRITON_CACHE_DIR"]
        with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
            ours, shipped = pool.map(entries_in, [f"{folder}/tuned", f"{folder}/shipped"])
        times = {size: profiled([ours[size], shipped[size]], layer.Layer().arguments(size, 0)) for size in ours}
    ratios = {size: round(own / theirs, 3) for size, (own, theirs) in times.items()}
    changed = [size for size in ours if ours[size] != shipped[size]]
    print(f"our time over the shipped table's: mean {fmean(ratios.values()):.3f}, worst {max(ratios.values())}", end="")
    print(f" (target 1.02); {ratios}; the entries for {changed} changed")


if __name__ == "__main__":
    run_parts([table])
