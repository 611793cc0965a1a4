"""What a search costs: CPU for each proposal, and the time and memory to start in a space of 10**21 combinations."""

import re
import subprocess
import sys
import time
from pathlib import Path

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


def giants():
    print("\n| Rules | CPU s to the first proposals | To the model's first | Peak MB |", flush=True)
    for name in GIANTS:
        subprocess.run([sys.executable, __file__, name], check=True)


def _giant(name):
    """Times count from the start of the process, imports included."""
    space = tt.Space(dict.fromkeys(NAMES, range(1, 11)), GIANTS[name])
    auto = strategy_named("auto")(tt.SearchContext(space))
    asked, first_s, done = auto.ask(4), time.process_time(), 0
    while done < 4:
        for config in asked:
            auto.tell(config, 1 / sum(config.values()))
        done, asked = done + len(asked), auto.ask(4)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(f"| {name} | {first_s:.2f} | {time.process_time():.2f} | {peak:.0f} |")


if __name__ == "__main__":
    _giant(sys.argv[1])
