"""Equal kernels must not beat each other, and a small gain must be found.

Usage: false_wins.py [cpu] [check] [gpu] [gain] [energy] [functions]

The targets are `faster` in at most 1% of the runs of equal kernels, and in 90% of those with a gain of 5%. The first
two parts need no GPU.
"""

from collections import Counter
from statistics import median

import numpy as np
from harness.commands import EXAMPLES, JOBS, caches_in, limited, run_parts, scratch, tuned

import truetune as tt
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.store import Store
from truetune.workers.inline import InlineWorker
from truetune.workers.local import LocalCluster


class InThisProcess(LocalCluster):
    """Measures without a worker, which spares each run from starting the driver."""

    def measurer(self, backend, state, device):
        return InlineWorker(state)


def count(kernel, n, spaces, cluster, **options):
    """Tune once in each space, and print the verdicts."""
    x = np.random.default_rng(0).standard_normal(n, np.float32)
    arguments, verdicts, gains = {"y": tt.Out(x), "x": x, "n": np.int32(n)}, Counter(), []
    for run, space in enumerate(spaces):
        job = tt.Job(kernel, space, arguments=arguments)
        with Store() as store:
            (result,) = Session(store, cluster).tune(job, Options(seed=run, **options))
        assert len({trial.variant for trial in result.trials}) == 2
        verdicts[result.verdict] += 1
        gains.append(result.trials[1].score)
    print(
        f"{result.times[''] * 1e6:.2f} us on {result.device}, by {result.timer}: {dict(verdicts)}. "
        f"The second config's median speedup is {median(gains):.3f}"
    )


def equal(runs):
    return [tt.Space({"TAG": [0, 1]}, default={"TAG": run % 2}) for run in range(runs)]


def cpu(runs=500):
    count(tt.CKernel(JOBS / "sine.c", "sine"), 5000, equal(runs), LocalCluster())


def check(runs=30):
    """`truetune check` must pass a job that has not changed."""
    job = EXAMPLES / "matmul_c/job.py"
    with scratch() as folder:
        tuning_s = tuned(job, folder)["wall"]
        checks = [limited(["-m", "truetune", "check", job], None, caches_in(folder), folder) for _ in range(runs)]
    alarms, check_s = [each for each in checks if each.status], median(each.seconds for each in checks)
    print(f"a check takes {check_s:.2f} s with its builds cached, and the tuning {tuning_s:.2f} s")
    print(f"false alarms: {len(alarms)} in {runs} checks", *(each.printed + each.errors for each in alarms), sep="\n")


def gpu():
    count(tt.CudaKernel(JOBS / "equal.cu", "smooth", grid=256, block=256), 2**16, equal(200), InThisProcess())


def gain():
    """At 1.98 GHz, the 300 cycles between the two configs are 0.15 us, of about 2.4."""
    kernel = tt.CudaKernel(JOBS / "equal.cu", "delayed", grid=256, block=256)
    count(kernel, 2**16, [tt.Space({"CYCLES": [2900, 2600]}, default={"CYCLES": 2900})] * 40, InThisProcess())


def energy():
    kernel = tt.CudaKernel(JOBS / "equal.cu", "smooth", grid=2**16, block=256)
    count(kernel, 2**24, equal(20), InThisProcess(), objective="energy")


def functions():
    """`tt.compare` of two functions that spin for as many cycles, and then of one that spins for 3% fewer."""
    import torch

    def spinning(cycles):
        def spin(x):
            torch.cuda._sleep(cycles)
            return x + 1

        return spin

    arguments = {"x": torch.randn(4096, device="cuda")}
    for cycles, runs in (90_000, 200), (87_200, 40):
        results = [tt.compare(spinning(90_000), spinning(cycles), arguments=arguments) for _ in range(runs)]
        old_s, speedup = median(each.default_times[""] for each in results), median(each.speedup for each in results)
        verdicts = dict(Counter(each.verdict for each in results))
        print(f"{old_s * 1e6:.1f} us, median speedup {speedup:.4f}: {verdicts}", flush=True)


if __name__ == "__main__":
    run_parts([cpu, check, gpu, gain, energy, functions])
