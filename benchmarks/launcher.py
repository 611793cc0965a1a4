"""`tt.CudaLauncher` against a serial loop that builds a program with nvcc and runs it, once for each config.

    python benchmarks/launcher.py [SAMPLE]

Both sides tune examples/launcher with no cached build. The loop's time is estimated from a random sample of its
configs, 10 by default. Needs a GPU and nvcc.
"""

import random
import subprocess
import sys
import time
from collections import Counter
from statistics import mean

from harness import EXAMPLES, ours, problem_of, scratch

from truetune.devices.cuda.nvrtc import architecture
from truetune.toolchain.nvcc import code_for, find_nvcc
from truetune.workers.local import usable_cores

FOLDER = EXAMPLES.resolve() / "launcher"
TILE = "BM", "BN", "BK", "TM"


def seconds(command, folder):
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def serial_build(config, cc, folder):
    tile = "-DTILE=" + "\\,".join(str(config[name]) for name in TILE)
    return seconds([find_nvcc(), "-O3", code_for(architecture(cc)), tile, FOLDER / "split_k.cu"], folder)


def serial_run(config, folder):
    return seconds(["./a.out", str(config["splits"])], folder)


def tuned():
    """Tune the example, and return the wall time."""
    with scratch() as folder:
        result = ours(FOLDER / "job.py", folder, "--strategy", "exhaustive")
    print(f"truetune on {result['device']} and {usable_cores()} cores: {result['wall']:.1f} s, {result['seconds']}")
    print(f"{dict(Counter(each['status'] for each in result['trials']))}: {result['best']}, {result['speedup']:.2f}x")
    print(f"verified: {result['verified']}; warnings: {result['warnings']}")
    return result["wall"]


def report(configs, builds, runs, ours_s):
    print(f"serial, from {len(runs)} configs: a build takes {mean(builds):.2f} s and a run {mean(runs):.2f} s")
    tiles = {tuple(config[name] for name in TILE) for config in configs}
    for what, count in (("every config", len(configs)), ("each tile once", len(tiles))):
        wall = count * mean(builds) + len(configs) * mean(runs)
        print(f"building {what}: {wall:.0f} s, or {wall / ours_s:.1f} times truetune's")


def main():
    problem = problem_of(FOLDER / "job.py")
    configs, builds, runs = list(problem.job.space), [], []
    for config in random.Random(0).sample(configs, int(sys.argv[1]) if sys.argv[1:] else 10):
        with scratch() as folder:
            builds.append(serial_build(config, problem.devices[0].arch, folder))
            runs.append(serial_run(config, folder))
    report(configs, builds, runs, tuned())


if __name__ == "__main__":
    main()
