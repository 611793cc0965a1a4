"""How good a config each search finds in so many trials, on recorded spaces, beside Kernel Tuner and Optuna.

    python benchmarks/search.py SPACES_FOLDER [--seeds 20] [--peer-seeds 5] [--only auto,cost]

A figure is the mean of (best time in the space / best time found). Failed configs count as trials.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from harness import search_costs, search_peers
from harness.commands import scratch

import truetune as tt
from truetune.backends.replay import Replay, Simulation
from truetune.formats.recorded import read_recording

MARKS = (25, 50, 100, 200)


class Recorded:
    def __init__(self, path):
        recording = read_recording(path)
        self.kernel, self.device = recording.kernel, recording.device
        self.outcomes = {config: each.seconds or each.status for config, each in recording.outcomes.items()}
        self.times = {config: each.seconds for config, each in recording.outcomes.items()}
        self.best = min(filter(None, self.times.values()))
        self.space = tt.Space.of(self.outcomes)
        self.exact = Replay(self.kernel, self.device, self.outcomes)
        self.siblings = []

    def share(self, config):
        return self.best / (self.times[config] or np.inf)


def ours(space, seed, strategy="auto", jobs=4, noise=0.0, budget=MARKS[-1], db=None):
    """Return the configs that the tuning loop tried, in order."""
    kernel = Replay(space.kernel, space.device, space.outcomes, Simulation(noise, seed)) if noise else space.exact
    result = tt.tune(tt.Job(kernel, space.space), budget=budget, strategy=strategy, seed=seed, jobs=jobs, db=db)
    return [trial.config for trial in result.trials]


def warm(space, seed):
    with scratch() as folder:
        ours(space.siblings[seed % len(space.siblings)], seed + 10**6, budget=100, db=Path(folder, "store.db"))
        return ours(space, seed, budget=50, db=Path(folder, "store.db"))


OURS = {
    "auto": ours,
    "auto-16-in-flight": partial(ours, jobs=16),
    "auto-3%-noise": partial(ours, noise=0.03),
    "auto-warm-start": warm,
    "evolution": partial(ours, strategy="evolution"),
    "random": partial(ours, strategy="random"),
}
PEERS = {
    **{name: partial(search_peers.kernel_tuner, name, MARKS[-1]) for name in search_peers.KERNEL_TUNER},
    "tpe": partial(search_peers.tpe, MARKS[-1]),
}


def row(name, search, spaces, seeds):
    started, found = time.process_time(), defaultdict(list)
    marks = MARKS[:2] if search is warm else MARKS
    for place, space in enumerate(spaces):
        for seed in seeds:
            shares = [space.share(config) for config in search(space, seed + 1000 * place)]
            for mark in marks:
                found[mark].append(max(shares[:mark]))
    cells = [f"{np.mean(found[mark]):.3f}" if mark in marks else "" for mark in MARKS]
    cells.append(f"{np.mean(np.array(found[100]) >= 0.95):.0%}" if 100 in marks else "")
    error = np.sqrt(np.reshape(found[50], (len(spaces), -1)).var(axis=1, ddof=1).mean() / len(found[50]))
    spent = time.process_time() - started
    print(f"| {name} | {len(seeds)} | {' | '.join(cells)} | {error:.3f} | {spent:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds KERNEL-DEVICE.csv.gz files")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--peer-seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=500_000)
    parser.add_argument("--only", default=",".join([*OURS, *PEERS, "cost", "giant"]), help="default: %(default)s")
    options = parser.parse_args()
    spaces = [Recorded(path) for path in sorted(options.folder.glob("*.csv.gz"))]
    if not spaces:
        parser.error(f"{options.folder} holds no .csv.gz file")
    for space in spaces:
        space.siblings = [other for other in spaces if other.kernel == space.kernel and other is not space]
    print(f"| Search | Seeds | {' | '.join(map(str, MARKS))} | Within 5% at 100 | Standard error at 50 | CPU s |")
    for name in options.only.split(","):
        seeds = range(options.first_seed, options.first_seed + (options.peer_seeds if name in PEERS else options.seeds))
        if name == "cost":
            search_costs.proposals(max(spaces, key=lambda space: space.space.size))
        elif name == "giant":
            search_costs.giants()
        else:
            usable = [space for space in spaces if space.siblings or name != "auto-warm-start"]
            row(name, (OURS | PEERS)[name], usable, seeds)


if __name__ == "__main__":
    main()
