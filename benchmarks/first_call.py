"""What a user waits for: a kernel's first call, from before Triton's and our import, each in a fresh process.

Usage: first_call.py [--runs N] [--no-peers] [CASE ...]

The processes start together and open the GPU with torch. Then they are measured one by one while the rest sleep.
The sides are `ours`, `background` (ours, tuning there), `triton` (its own tuner), `parallel` (that, after a warm-up on
16 threads) and `floor` (the kernel with one config).
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from harness.commands import caches_in, scratch

STATES = "cold", "compiled", "stored"  # each side's processes share their caches, so the order gives the state
STEP_S = 0.005  # between the later calls of a tuning in the background


def first_call(side, name):
    import torch

    torch.randn(8, device="cuda", dtype=torch.float16).sum().item()
    print(flush=True)
    input()
    start = time.perf_counter()
    import triton
    from jobs.triton_cases import CASES

    case = CASES[name]()
    function = triton.jit(case.function)
    if side in ("ours", "background"):
        import truetune as tt

        kernel = tt.autotune(case.configs, case.key, background=side == "background")(function)
    else:
        configs = case.configs[:1] if side == "floor" else case.configs
        kernel = triton.autotune(configs, case.key, cache_results=True)(function)
    if side == "parallel":
        with ThreadPoolExecutor(16) as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
            kernel.warmup(*case.arguments, grid=case.grid)
    kernel[case.grid](*case.arguments)
    torch.cuda.synchronize()
    found = {"seconds": time.perf_counter() - start, "held": [0.0]}
    while side == "background" and not kernel.cache:
        time.sleep(STEP_S)
        called = time.perf_counter()
        kernel[case.grid](*case.arguments)
        found["held"].append(time.perf_counter() - called)
        torch.cuda.synchronize()
    found["tuned"] = time.perf_counter() - start
    print(json.dumps(found | {"pick": case.configs.index(kernel.best_config)}), flush=True)


def judge():
    """Print the profiler's time for the configs that each line of input names."""
    import triton
    from harness.launches import device_durations
    from jobs.triton_cases import CASES

    for line in sys.stdin:
        name, picks, os.environ["TRITON_CACHE_DIR"] = json.loads(line)
        case = CASES[name]()
        launch = partial(triton.jit(case.function)[case.grid], *case.arguments)
        launches = [partial(launch, **case.configs[each].all_kwargs()) for each in picks]
        print(json.dumps(device_durations(launches, case.function.__name__, 100)), flush=True)


def child(*arguments, environment=None):
    command = [sys.executable, __file__, "--child", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def ask(process, question=""):
    print(question, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def forget_picks(environment):
    """Leave the compiled kernels in the caches, and remove both tuners' picks."""
    for folder, pattern in ("TRUETUNE_CACHE_DIR", "truetune.db*"), ("TRITON_CACHE_DIR", "*/*.autotune.json"):
        for path in Path(environment[folder]).glob(pattern):
            path.unlink()


def main(names, runs, peers):
    plan = [(side, state, run) for run in range(runs) for side in ("floor", "ours") for state in STATES]
    plan += [("background", "cold", run) for run in range(runs)]
    if peers:
        plan += [("parallel", "cold", 0), *(("triton", state, 0) for state in STATES)]
    with scratch() as folder, child() as profiler:
        caches = {
            (name, side, run): caches_in(f"{folder}/{name}/{side}{run}") for name in names for side, _, run in plan
        }
        waiting = {
            (n, *each): child(each[0], n, environment=caches[n, each[0], each[2]]) for n in names for each in plan
        }
        for process in waiting.values():
            process.stdout.readline()
        for name in names:
            found = {}
            for side, state, run in plan:
                if state == "compiled":
                    forget_picks(caches[name, side, run])
                with waiting[name, side, state, run] as process:
                    found.setdefault((side, state), []).append(ask(process))
                    process.kill()  # it has answered, and torch takes a second to exit
            picks = list({each["pick"] for (side, _), row in found.items() for each in row if side != "floor"})
            question = json.dumps([name, picks, caches[name, "ours", 0]["TRITON_CACHE_DIR"]])
            report(name, found, dict(zip(picks, ask(profiler, question), strict=True)))


def report(name, found, times):
    print(name)
    for (side, state), row in found.items():
        seconds, floor = (median(each["seconds"] for each in of) for of in (row, found["floor", state]))
        said = f"  {side:10} {state:8} {seconds:6.2f} s, {seconds / floor:5.2f} times the floor"
        said += f" (runs: {', '.join(format(each['seconds'], '.2f') for each in row)})"
        if side != "floor":
            said += f"; picks take {', '.join(format(1e6 * times[each['pick']], '.2f') for each in row)} us"
        if side == "background":
            held = sorted(seconds for each in row for seconds in each["held"])
            said += f"; tuned after {median(each['tuned'] for each in row):.1f} s and {len(held) // len(row)} calls"
            said += f", the longest held {', '.join(f'{1e3 * each:.0f}' for each in held[:-4:-1])} ms"
        print(said, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["matmul 2048^3", "SiLU"])
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--child", nargs="*", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child is None:
        main(given.cases, given.runs, not given.no_peers)
    elif given.child:
        first_call(*given.child)
    else:
        judge()
