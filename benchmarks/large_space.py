"""The best GEMM found against the wall clock, beside Kernel Tuner, in a space too large to try in full.

Usage: large_space.py [STRATEGY [SECONDS]], for one of Kernel Tuner's strategies and its time limit.
"""

import sys

from harness import EXAMPLES, kernel_tuner, ours, profiled, scratch

from truetune.core.config import Config

JOB = EXAMPLES / "gemm/large.py"
OURS_S, SEEDS = 12, 3


def main(strategy="adaptive_tabu_greywolf", seconds=120):
    runs = []
    for seed in range(SEEDS):
        with scratch() as folder:  # the limit leaves a second for starting and ending the process
            runs.append(ours(JOB, folder, "--time-limit", OURS_S - 1, "--seed", seed))
        print(f"seed {seed}: {runs[-1]['wall']:.1f} s, {runs[-1]['measured']} trials, {runs[-1]['times']}", flush=True)
    with scratch() as folder:
        options = {"time_limit": int(seconds), "max_fevals": 10_000}
        theirs = kernel_tuner(JOB, folder, block_size_names=["BX", "BY"], strategy=strategy, strategy_options=options)
    rows = [(f"truetune, seed {seed}", run["wall"], run["measured"], run["best"]) for seed, run in enumerate(runs)]
    for limit in [*(each for each in (12, 30, 60) if each < int(seconds)), theirs["wall"]]:
        if done := [trial for trial in theirs["trials"] if trial["at"] <= limit]:
            rows.append((strategy, limit, len(done), min(done, key=lambda trial: trial["seconds"])["config"]))
    times = profiled(JOB, [config for *_, config in rows], "gemm")
    for name, wall, trials, config in rows:
        best = f"{times[Config(config)] * 1e6:.1f} us" if Config(config) in times else "does not work"
        print(f"{name:24} {wall:6.1f} s {trials:5} trials  {best}  {Config(config).label}")


if __name__ == "__main__":
    main(*sys.argv[1:])
