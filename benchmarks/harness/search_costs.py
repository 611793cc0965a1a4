"""What a search costs: CPU for each proposal, and the time and memory to start in a space of 10**21 combinations."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import truetune as tt
from truetune.search import strategy_named

NAMES = [f"P{i}" for i in range(21)]
GIANTS = {  # all but the first two keep about one combination in a million
    "no rules": [],
    "loose rules": ["P0 * P1 <= 50", " + ".join(NAMES) + " < 130"],
    "six equalities": [f"P{i} + P{i + 1} == 11" for i in range(6)],
    "one sum of all": " + ".join(NAMES) + " <= 56",
    "one function, a sum": lambda **config: sum(config.values()) <= 56,
    "one function, six equalities": lambda **c: all(c[f"P{i}"] + c[f"P{i + 1}"] == 11 for i in range(0, 12, 2)),
    "one function, a hash": lambda **config: hash(tuple(config.values())) % 10**6 == 0,
}


def proposals(space):
    """Print the CPU time of asking and telling, for each config, after a history of random trials and a few guided."""
    print("\n| Trials | Asked at a time | CPU ms for each config |")
    for trials in (200, 5000):
        for batch in (1, 4, 16):
            context = tt.SearchContext(space.space, budget=trials + 100)
            auto = strategy_named("auto")(context)
            for config in strategy_named("random")(context).ask(trials - 64):
                auto.tell(config, space.share(config) or None)
            for count in (40, 48):
                started, done = time.process_time(), 0
                while done < count:
                    for config in auto.ask(batch):
                        auto.tell(config, space.share(config) or None)
                        done += 1
            print(f"| {trials} | {batch} | {1000 * (time.process_time() - started) / done:.1f} |", flush=True)


def giants(seeds=range(9)):
    """Print medians, since a blind draw that succeeds once in a million is a matter of luck."""
    print("\n| Rules | CPU s to the first proposals | The slowest seed | For each later config | Peak MB |", flush=True)
    for name in GIANTS:
        runs = [subprocess.check_output([sys.executable, __file__, name, str(seed)]).split() for seed in seeds]
        first_s, later_s, peak = np.array(runs, float).T
        print(f"| {name} | {np.median(first_s):.2f} | {first_s.max():.2f} | {later_s.mean():.2f} | {peak.max():.0f} |")


def _giant(name, seed):
    """The first time counts from the start of the process, imports included. The second includes the model's start."""
    space = tt.Space(dict.fromkeys(NAMES, range(1, 11)), GIANTS[name])
    auto = strategy_named("auto")(tt.SearchContext(space, seed))
    asked, first_s, told, later = auto.ask(4), time.process_time(), 0, 0
    while told < 4:
        for config in asked:
            auto.tell(config, 1 / sum(config.values()))
        told, asked = told + len(asked), auto.ask(4)
        later += len(asked)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(first_s, (time.process_time() - first_s) / later, peak)


if __name__ == "__main__":
    _giant(sys.argv[1], int(sys.argv[2]))
