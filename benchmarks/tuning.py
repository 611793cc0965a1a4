"""truetune beside Kernel Tuner 1.5. Usage: tuning.py [gemm] [picks] [c]

With EVERY=N in the environment, Kernel Tuner tunes one in N of the GEMM's configs, and its whole time is estimated.
"""

import os
from collections import Counter
from statistics import median

from harness import (
    EXAMPLES,
    caches_in,
    kernel_tuner,
    opened,
    ours,
    problem_of,
    profiled,
    run_works,
    scratch,
    whole_wall,
)

from truetune.core.config import Config
from truetune.stats.samples import center

GEMM, MATMUL = EXAMPLES / "gemm/job.py", EXAMPLES / "matmul_c/job.py"


def cold(job):
    """Return a tuning with empty caches, and the wall time of running it again."""
    with scratch() as folder:
        first = ours(job, folder, "--strategy", "exhaustive")
        again = ours(job, folder, "--strategy", "exhaustive")
    assert again["measured"] == 0
    stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in first["seconds"].items())
    print(f"truetune: {first['wall']:.2f} s ({stages}); rerun {again['wall']:.2f} s", flush=True)
    return first


def gemm():
    runs = [cold(GEMM) for _ in range(3)]
    last, every = runs[-1], int(os.environ.get("EVERY", 1))
    print(last["device"], dict(Counter(trial["status"] for trial in last["trials"])), last["warnings"])
    print(f"pick {last['best']}: {last['times']}, {last['speedup']:.3f}x {last['interval']}", flush=True)
    with scratch() as folder:
        theirs = kernel_tuner(GEMM, folder, block_size_names=["BX", "BY"], every=every)
    wall, how = whole_wall(theirs, len(last["trials"]) if every > 1 else 0)
    status = next(trial["status"] for trial in last["trials"] if trial["config"] == theirs["best"])
    print(f"Kernel Tuner: {wall:.1f} s{how}")
    print(f"its pick {theirs['best']} reads {theirs['seconds'] * 1e3:.3f} ms, and is {status} here")
    print(f"GEMM wall time ratio: {wall / median(run['wall'] for run in runs):.1f} (target 9.5)")


def picks():
    with scratch() as folder:
        chosen = [
            Config(ours(GEMM, folder, "--db", f"{run}.db", "--seed", run, "--strategy", "random")["best"])
            for run in range(10)
        ]
        os.environ["TRUETUNE_CACHE_DIR"] = caches_in(folder)["TRUETUNE_CACHE_DIR"]
        times = profiled(GEMM, list(problem_of(GEMM).job.space), "gemm")
        del os.environ["TRUETUNE_CACHE_DIR"]
    regrets = [times[pick] / min(times.values()) for pick in chosen]
    print(f"true best {min(times.values()) * 1e6:.1f} us; picks / best: {[round(each, 4) for each in regrets]}")
    print(f"within 2%: {sum(each <= 1.02 for each in regrets)} of 10 (target 9)")


def c():
    mine = cold(MATMUL)
    with scratch() as folder:
        theirs = kernel_tuner(MATMUL, folder)
    runner, variants = opened(MATMUL, [mine["best"], theirs["best"]])
    assert len(variants) == 1 + (mine["best"] != theirs["best"]), "a pick does not work"
    samples = runner.time(variants * 200, 10)
    times = [center(samples[index :: len(variants)]) for index in range(len(variants))]
    print(f"Kernel Tuner: {theirs['wall']:.1f} s; C wall time ratio {theirs['wall'] / mine['wall']:.2f} (target 1.8)")
    print(f"our pick {mine['best']} takes {times[0] / times[-1]:.3f} of the time of its pick {theirs['best']}")


if __name__ == "__main__":
    run_works([gemm, picks, c])
