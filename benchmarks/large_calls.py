"""Memory and time on calls that hold gigabytes. Usage: large_calls.py [device_memory] [paged] [moe] [host_memory]

All but `host_memory` need a GPU. Each runs in a fresh process with empty caches, and its start counts.
"""

import json
import sys
import time
import warnings

from harness.commands import EXAMPLES, JOBS, caches_in, run_parts, scratch, stages_of, timed, tuned
from harness.memory import peaks_on_the_gpu, peaks_on_the_host

BLOCKS, WARPS = [16, 32, 64, 128], [2, 4]
ON_THE_HOST = """
import numpy as np

def arguments(seed):
    random = np.random.default_rng(seed)
    return {{name: random.standard_normal((rows, 1000), np.float32) for name, rows in {rows}.items()}}

def old({names}):
    return {old}

def new({names}):
    return {new}
"""
HOST_CALLS = {  # each takes and returns 400 MB in all
    "200 MB in, 200 MB out": ({"x": 50_000}, "np.maximum(x, 0) * 2", "np.abs(x) + x"),
    "3 inputs and an output of 100 MB": (dict.fromkeys("xyz", 25_000), "x * z + y * z", "(x + y) * z"),
    "400 MB summed by rows": ({"x": 100_000}, "x.sum(1)", "x @ np.ones(1000, np.float32)"),
}


def compared(file, folder, **variables):
    command = ["-m", "truetune", "compare", f"{file}:old", f"{file}:new", "--json"]
    return timed(command, folder, caches_in(folder) | variables)


def device_memory():
    with scratch() as folder, peaks_on_the_gpu() as peaks:
        result = compared(JOBS / "softmax_pair.py", folder, SOFTMAX_MIB="6144")
    print(
        f"6 GiB in, 6 GiB out: {result['verdict']} in {result['wall']:.1f} s ({stages_of(result)}) {result['warnings']}"
    )
    taken = peaks["taken"] / 2**30
    print(f"{taken:.1f} GiB of the {result['device']}: {taken / 12:.2f} times (target 3.5 at most)")


def host_memory():
    for name, (rows, old, new) in HOST_CALLS.items():
        with scratch() as folder:
            with open(file := f"{folder}/pair.py", "w") as pair:
                pair.write(ON_THE_HOST.format(rows=rows, names=", ".join(rows), old=old, new=new))
            with peaks_on_the_host() as peaks:
                result = compared(file, folder)
        ratio = peaks["resident"] / 400e6
        print(f"{name}: {result['verdict']} in {result['wall']:.1f} s; {ratio:.2f} times resident (target 4.5 at most)")


def as_a_function():
    import paged_attention as paged

    import truetune as tt

    job = tt.Job(
        tt.Function(paged.attend),
        tt.Space({"BLOCK": BLOCKS, "num_warps": WARPS}, default={"BLOCK": 16, "num_warps": 4}),
        arguments=lambda seed: paged.arguments(0.6, seed),
        reference=paged.reference,
    )
    return tt.tune(job).to_dict()


def under_the_decorator():
    import paged_attention as paged
    import torch
    import triton

    import truetune as tt

    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block in BLOCKS for warps in WARPS]
    kernel, given = tt.autotune(configs, key=["length"])(paged.decode), paged.arguments(0.8)
    out, calls = torch.empty_like(given["q"]), []
    with warnings.catch_warnings(record=True) as said:
        for _ in range(20):
            torch.cuda.synchronize()
            start = time.perf_counter()
            kernel[paged.BATCH, paged.HEADS](out, *given.values(), paged.LENGTH, paged.HEADS, paged.WIDTH, paged.PAGE)
            torch.cuda.synchronize()
            calls.append(time.perf_counter() - start)
    torch.testing.assert_close(out.float(), paged.reference(**given), rtol=0.02, atol=0.002)
    return kernel.result.to_dict() | {"calls": calls, "warned": [str(each.message) for each in said]}


def paged():
    with scratch() as folder:
        result = timed([__file__, "--part", "as_a_function"], folder)
    print(f"a Function, on 60%: verified {result['verified']!r} in {result['wall']:.1f} s (target 20)")
    print(f"  {stages_of(result)}; {[each['status'] for each in result['trials']]} {result['warnings']}", flush=True)
    with scratch() as folder:
        result = timed([__file__, "--part", "under_the_decorator"], folder)
    first, *later = result["calls"]
    print(f"the decorator, on 80%: verified {result['verified']!r} in a first call of {first:.2f} s (target 5)")
    print(f"  later calls take at most {max(later) * 1e3:.2f} ms; {result['warned']} {result['warnings']}")


def moe():
    with scratch() as folder:
        result = tuned(EXAMPLES / "moe/job.py", folder, "--seed", "0")
    print(
        f"examples/moe/job.py: {result['wall']:.1f} s (target 50), {len(result['trials'])} trials; {stages_of(result)}"
    )
    print(" ".join(f"{each['workload']['M']}: {each['time'] * 1e6:.0f} us" for each in result["picks"]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--part"]:
        sys.path.insert(0, str(JOBS))
        print(json.dumps({"as_a_function": as_a_function, "under_the_decorator": under_the_decorator}[sys.argv[2]]()))
    else:
        run_parts([device_memory, paged, moe, host_memory])
