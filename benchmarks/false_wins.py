"""Equal kernels must not beat each other. Usage: false_wins.py [cpu] [gpu]

The target is `faster` in at most 1% of runs.
"""

from collections import Counter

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


def count(kernel, n, runs, cluster):
    x = np.random.default_rng(0).standard_normal(n, np.float32)
    arguments, verdicts = {"y": tt.Out(x), "x": x, "n": np.int32(n)}, Counter()
    for run in range(runs):
        job = tt.Job(kernel, tt.Space({"TAG": [0, 1]}, default={"TAG": run % 2}), arguments=arguments)
        with Store() as store:
            (result,) = Session(store, cluster).tune(job, Options(seed=run))
        assert len({trial.variant for trial in result.trials}) == 2
        verdicts[result.verdict] += 1
    print(f"two equal variants of {result.times[''] * 1e6:.1f} us on {result.device}: {dict(verdicts)}")


def cpu():
    count(tt.CKernel(HERE / "jobs/sine.c", "sine"), 5000, 500, LocalCluster())


def gpu():
    count(tt.CudaKernel(HERE / "jobs/equal.cu", "smooth", grid=256, block=256), 2**16, 200, InThisProcess())


if __name__ == "__main__":
    run_works([cpu, gpu])
