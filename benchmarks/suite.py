"""`truetune suite` against a serial build-then-run loop with NVBench's entropy criterion, as CCCL's script runs.

    python benchmarks/suite.py [--sample N] [--state FOLDER] [--builds-only] [--pause-after SECONDS]

Both sides tune examples/suite on one type, with the same compile command and no cached build. The serial side's time
is the sum of its steps, so it can be taken in parts: the same --state goes on, and its builds, which use one core and
no GPU, can be made beforehand. With --sample it tries base and N random variants, and its whole time is estimated.
Needs a GPU, nvcc and cuda-bench.
"""

import argparse
import json
import pickle
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, median

import numpy as np
from harness.commands import EXAMPLES, caches_in, scratch

from truetune.backends.nvbench.protocol import EXECUTABLE, unpack
from truetune.backends.nvbench.sources import SourceFolder
from truetune.core.backend import Artifact
from truetune.core.workload import position_weight
from truetune.space.ranges import variant_name
from truetune.space.space import Space
from truetune.workers.local import usable_cores

FOLDER, NAME, AXIS, TYPE = EXAMPLES.resolve() / "suite", "scan", "T{ct}=U32", "uint32_t"
JUDGING_RUNS = 3


def say(text):
    print(text, flush=True)


class Serial:
    def __init__(self, folder):
        self.folder = folder
        project = SourceFolder(FOLDER)
        ranges, self.recipe = project.ranges(NAME), project.recipe(NAME, "variant")
        self.shorts = {each.macro: each.short for each in ranges}
        configs = list(Space({each.macro: each.values for each in ranges}))
        random.Random(0).shuffle(configs)
        self.configs = {variant_name(config, self.shorts): config for config in [{}, *configs]}

    def build(self, name):
        built = self.recipe.build({"TUNE_BASE": 1} if name == "base" else {**self.configs[name], "TUNE_T": TYPE})
        return built if isinstance(built, Artifact) else None

    def run(self, built):
        """Return the median time of each state, or None if the run fails or skips one."""
        flags = ["-a", AXIS, "--jsonbin", "result.json", "--stopping-criterion", "entropy", "-d", "0", "-b", "base"]
        with scratch() as folder:
            unpack(built.code, Path(folder))
            if subprocess.run([f"./{EXECUTABLE}", *flags], cwd=folder, stdout=subprocess.DEVNULL).returncode:
                return None
            (benchmark,) = json.loads(Path(folder, "result.json").read_text())["benchmarks"]
            files = [
                entry["value"]
                for state in benchmark["states"]
                for summary in state["summaries"] or ()
                if not state["is_skipped"] and summary["tag"] == "nv/json/bin:nv/cold/sample_times"
                for entry in summary["data"]
                if entry["name"] == "filename"
            ]
            times = [float(np.median(np.fromfile(Path(folder, file), "<f4"))) for file in files]
        return times if len(times) == len(benchmark["states"]) else None

    def remembered(self, name, work):
        """Return what `work` gives and the seconds that it took, from the state's folder if it is there."""
        path = self.folder / f"{name}.pickle"
        if not path.exists():
            start = time.perf_counter()
            outcome = work()
            path.with_suffix(".part").write_bytes(pickle.dumps((outcome, time.perf_counter() - start)))
            path.with_suffix(".part").rename(path)
        return pickle.loads(path.read_bytes())

    def built(self, name):
        return self.remembered(f"build {name}", lambda: self.build(name))

    def step(self, name):
        built, build_s = self.built(name)
        times, run_s = self.remembered(f"run {name}", lambda: built and self.run(built))
        return {"build_s": build_s, "run_s": run_s, "times": times}


def score(times, base):
    weights = [position_weight(index, len(base)) for index in range(len(base))]
    return float(np.average(np.divide(base, times), weights=weights)) if times else 0.0


def ours(serial):
    command = [sys.executable, "-m", "truetune", "suite", FOLDER, "-a", AXIS, "--json", "--seed", "0"]
    with scratch() as folder:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=caches_in(folder), stdout=subprocess.PIPE, check=True)
        wall = time.perf_counter() - start
    result = json.loads(done.stdout)
    kept = {name: result[name] for name in ("device", "verdict", "speedup", "interval", "seconds", "measured")}
    passed = sum(trial["status"] == "ok" for trial in result["trials"])
    return kept | {"wall": wall, "passed": passed, "pick": variant_name(result["best"], serial.shorts)}


def judge(serial, picks):
    """Return each pick's score from fresh, alternating runs: the best of a table was also lucky."""
    names = list(dict.fromkeys(["base", *picks]))
    passes = [{name: serial.run(serial.built(name)[0]) for name in names} for _ in range(JUDGING_RUNS)]
    return [median(score(times[name], times["base"]) for times in passes) for name in picks]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, metavar="N", help="how many variants the serial side tries")
    parser.add_argument("--state", type=Path, help="keeps the finished steps")
    parser.add_argument("--builds-only", action="store_true", help="make the serial side's builds, and stop")
    parser.add_argument("--pause-after", type=float, default=float("inf"), metavar="SECONDS")
    options, started, temporary = parser.parse_args(), time.monotonic(), scratch()
    serial, steps = Serial(options.state or Path(temporary.name)), {}
    serial.folder.mkdir(exist_ok=True)
    if not serial.remembered("warm-up", lambda: bool(serial.build("base")))[0]:  # so neither side reads a cold disk
        sys.exit("base does not build.")
    if not options.builds_only:
        mine, _ = serial.remembered("ours", lambda: ours(serial))
        say(f"truetune on {usable_cores()} cores: {json.dumps(mine)}")
    names = list(serial.configs)[: options.sample and 1 + options.sample]
    for name in names:
        if time.monotonic() - started > options.pause_after:
            sys.exit(f"paused before {name}.")
        steps[name] = serial.built(name)[1] if options.builds_only else serial.step(name)
        say(f"serial {len(steps)}/{len(names)} {name}: {steps[name]}")
    if not options.builds_only:
        report(serial, mine, steps)


def report(serial, mine, steps):
    wall = len(serial.configs) * mean(step["build_s"] + step["run_s"] for step in steps.values())
    table = {name: score(step["times"], steps["base"]["times"]) for name, step in steps.items()}
    picks = [mine["pick"], max(table, key=table.get)]
    builds = [step["build_s"] for step in steps.values()]
    say(f"serial builds: {sum(builds):.0f} s; {min(builds):.1f} to {max(builds):.1f}, median {median(builds):.1f}")
    say(f"wall time: serial {wall:.0f} s, truetune {mine['wall']:.1f} s: {wall / mine['wall']:.1f} times less")
    own, theirs = judge(serial, picks)
    say(f"the best of the serial table of {len(steps)} scored {table[picks[1]]:.4f} there")
    say(f"scores afresh: truetune {picks[0]} {own:.4f}, serial {picks[1]} {theirs:.4f}: {own / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
