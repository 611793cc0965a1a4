"""What variants that cannot win cost. Usage: hopeless.py [slow] [peer] [fused]

With EVERY=N in the environment, Kernel Tuner tunes one in N of the configs, and its whole time is estimated from those.
"""

import os
import time
from collections import Counter
from statistics import mean, median

from harness import EXAMPLES, HERE, compiled, kernel_tuner, ours, problem_of, profiled, run_works, scratch

from truetune.core.backend import Artifact
from truetune.core.config import Config
from truetune.engine.session.engine import Engine
from truetune.engine.session.session import Session
from truetune.store import Store

SLOW, FUSED = HERE / "jobs/slow.py", EXAMPLES / "fused/job.py"


def seconds_on_each_slow_variant():
    """Tune once more, noting how long the device was held for each check that timed out, a kill included."""
    held, check = [], Engine.check

    async def noting(engine, *arguments, **options):
        start = time.perf_counter()
        outcome = await check(engine, *arguments, **options)
        held.extend([time.perf_counter() - start] * (getattr(outcome, "status", "") == "timeout"))
        return outcome

    Engine.check = noting
    with Store() as store:
        Session(store).tune_prepared(problem_of(SLOW), time.monotonic())
    Engine.check = check
    return held


def slow():
    with scratch() as folder:
        mine = ours(SLOW, folder)
    print(f"truetune: {mine['wall']:.2f} s {mine['seconds']}, {dict(Counter(t['status'] for t in mine['trials']))}")
    held = seconds_on_each_slow_variant()
    print(
        f"{len(held)} slow variants: {mean(held) * 1e3:.1f} ms each (target 30): {[round(1e3 * s) for s in held]}",
        flush=True,
    )


def peer():
    every = int(os.environ.get("EVERY", 1))
    with scratch() as folder:
        mine = ours(SLOW, folder)
    with scratch() as folder:
        theirs = kernel_tuner(SLOW, folder, block_size_names=["THREADS"], every=every)
    wall, tried = theirs["wall"], list(zip(theirs["trials"], theirs["costs"], strict=True))
    for is_slow in (0, 1):
        costs = [cost for trial, cost in tried if trial["config"]["REDUNDANT"] == is_slow]
        wall += (sum(trial["config"]["REDUNDANT"] == is_slow for trial in mine["trials"]) - len(costs)) * median(costs)
    slowest = [trial["seconds"] for trial in theirs["trials"] if trial["config"]["REDUNDANT"]]
    print(f"Kernel Tuner: {wall:.1f} s, from {len(tried)} configs; {len(slowest)} slow ones take {mean(slowest):.2f} s")
    print(f"truetune: {mine['wall']:.2f} s; wall time ratio {wall / mine['wall']:.1f} (target 25)", flush=True)
    times = profiled(SLOW, [trial["config"] for trial in mine["trials"] if not trial["config"]["REDUNDANT"]], "iterate")
    for name, pick in (("ours", mine["best"]), ("theirs", theirs["best"])):
        print(f"{name}: {pick}, {times[Config(pick)] / min(times.values()):.4f} of the best time by the profiler")
    print(f"theirs is among our ties: {theirs['best'] in [mine['best'], *mine['ties']]}")


def fused():
    with scratch() as folder:
        mine = ours(FUSED, folder)
    print(f"truetune: {mine['wall']:.1f} s {mine['seconds']}, {dict(Counter(t['status'] for t in mine['trials']))}")
    print(f"pick {mine['best']}, {mine['verdict']} {mine['speedup']}, verified {mine['verified']}")
    problem = problem_of(FUSED)
    (workload,), built = problem.job.workloads, [trial for trial in mine["trials"] if trial["usage"]]
    exact = [problem._needs(Config(t["config"]), workload)["shared_bytes"] == t["usage"]["shared_bytes"] for t in built]
    print(f"predicted shared memory equals the compiler's for {sum(exact)} of {len(exact)} built")
    screened = [Config(trial["config"]) for trial in mine["trials"] if not trial["usage"]]
    forced = compiled(problem, screened).values()
    print(f"{len(screened)} builds saved; forced, {sum(isinstance(each, Artifact) for each in forced)} compile")


if __name__ == "__main__":
    run_works([slow, peer, fused])
