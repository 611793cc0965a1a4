"""The search for a pick on each shape, on recorded tables. Usage: shapes.py SHAPES_FOLDER [--seeds 10]

A figure is the best time over the pick's time: its mean over the shapes, and on the worst shape.
"""

import argparse
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness.commands import scratch

import truetune as tt
from truetune.backends.replay import Replay
from truetune.core.config import Config
from truetune.core.workload import Workload
from truetune.formats.recorded import read_recording

BUDGETS, UNTUNED_BUDGET = (32, 64, 96, 160), 96


class Table:
    def __init__(self, path):
        recording = read_recording(path)
        self.axes = [name for name in ("M", "N") if name in next(iter(recording.outcomes))]
        self.shapes = recording.by_workload(self.axes)
        self.best = {shape: min(e.seconds for e in row.values() if e.seconds) for shape, row in self.shapes.items()}

    def share(self, shape, config):
        return self.best[shape] / (self.shapes[shape][Config(config)].seconds or np.inf)

    def tune(self, shapes, **options):
        """As `truetune replay --axes --each` does, without reading the file each time."""
        outcomes = {}
        for shape in shapes:
            for config, outcome in self.shapes[shape].items():
                outcomes.setdefault(config, {})[Workload(shape).label] = outcome.seconds or outcome.status
        return tt.tune(tt.Job(Replay("kernel", "recorded", outcomes), workloads=shapes, each=True), jobs=4, **options)

    def tuned(self, seed, budget):
        result = self.tune(list(self.shapes), seed=seed, budget=budget)
        shares = [self.share(Config(each.workload), each.best) for each in result.picks]
        return np.mean(shares), min(shares), len(result.trials)

    def untuned(self, seed):
        """Tune a chessboard of the shapes, and dispatch the others through the exported module."""
        values = {axis: sorted({shape[axis] for shape in self.shapes}) for axis in self.axes}
        odd = [each for each in self.shapes if sum(values[axis].index(each[axis]) for axis in self.axes) % 2]
        with scratch() as folder:
            self.tune(
                [each for each in self.shapes if each not in odd], seed=seed, budget=UNTUNED_BUDGET, db=f"{folder}/db"
            )
            export = [sys.executable, "-m", "truetune", "export", "db", "-o", "picks.py"]
            subprocess.run(export, cwd=folder, check=True, capture_output=True)
            pick = runpy.run_path(f"{folder}/picks.py")["pick"]
        return np.mean([self.share(shape, pick(**shape)) for shape in odd])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    tables, seeds = [Table(path) for path in sorted(given.folder.glob("*.csv*"))], range(given.seeds)
    shares = np.array([[table.untuned(seed) for seed in seeds] for table in tables])
    print(f"shapes that were not tuned: {shares.mean():.3f}; by table {shares.mean(axis=1).round(3)}", flush=True)
    for budget in (*BUDGETS, None):
        mean, worst, tried = np.mean([table.tuned(seed, budget) for table in tables for seed in seeds], axis=0)
        print(f"budget {budget}: mean shape {mean:.4f}, worst shape {worst:.3f}, {tried:.0f} configs", flush=True)


if __name__ == "__main__":
    main()
