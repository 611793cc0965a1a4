"""Equal kernels must not beat each other, and a small gain must be found. Usage: false_wins.py [cpu] [gpu] [gain]

The targets are `faster` in at most 1% of the runs of equal kernels, and in 90% of those with a gain of 5%.
"""

from collections import Counter
from statistics import median

import numpy as np
from harness import HERE, run_works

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


def count(kernel, n, spaces, cluster):
    """Tune once in each space, and print the verdicts."""
    x = np.random.default_rng(0).standard_normal(n, np.float32)
    arguments, verdicts, gains = {"y": tt.Out(x), "x": x, "n": np.int32(n)}, Counter(), []
    for run, space in enumerate(spaces):
        with Store() as store:
            (result,) = Session(store, cluster).tune(tt.Job(kernel, space, arguments=arguments), Options(seed=run))
        assert len({trial.variant for trial in result.trials}) == 2
        verdicts[result.verdict] += 1
        gains.append(result.trials[1].score)
    print(
        f"{result.times[''] * 1e6:.2f} us on {result.device}, by {result.timer}: {dict(verdicts)}. "
        f"The second config's median speedup is {median(gains):.3f}"
    )


def equal(runs):
    return [tt.Space({"TAG": [0, 1]}, default={"TAG": run % 2}) for run in range(runs)]


def cpu():
    count(tt.CKernel(HERE / "jobs/sine.c", "sine"), 5000, equal(500), LocalCluster())


def gpu():
    count(tt.CudaKernel(HERE / "jobs/equal.cu", "smooth", grid=256, block=256), 2**16, equal(200), InThisProcess())


def gain():
    """At 1.98 GHz, the 300 cycles between the two configs are 0.15 us, of about 2.4."""
    kernel = tt.CudaKernel(HERE / "jobs/equal.cu", "delayed", grid=256, block=256)
    count(kernel, 2**16, [tt.Space({"CYCLES": [2900, 2600]}, default={"CYCLES": 2900})] * 40, InThisProcess())


if __name__ == "__main__":
    run_works([cpu, gpu, gain])
