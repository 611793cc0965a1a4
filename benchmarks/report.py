"""How long `truetune report` takes on a store of many Triton keys, from process start to exit.

python benchmarks/report.py [KEYS ...]
"""

import itertools
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median

from harness import scratch

from truetune.core.config import Config
from truetune.core.record import Baseline, JobInfo, Pick
from truetune.core.trial import Round, Status, Trial
from truetune.store import Store

PARAMETERS = {"BLOCK_M": [32, 64, 128], "BLOCK_N": [32, 64, 128], "num_warps": [4, 8], "num_stages": [2, 3]}
CONFIGS = [Config(zip(PARAMETERS, values, strict=True)) for values in itertools.product(*PARAMETERS.values())]
REPEATS = 3


def write_store(path, keys):
    """Write what the decorator does: a job for each key, here of 36 configs with nine samples each."""
    random = Random(0)
    with Store(path) as store:
        for key in range(keys):
            label, values = f"M={key + 1} x.dtype=torch.float16", {"M": key + 1, "x.dtype": "torch.float16"}
            info = JobInfo("matmul", "GPU", "9.0", PARAMETERS, len(CONFIGS), CONFIGS[0], {label: 1.0}, {label: values})
            times = {str(index): random.uniform(1e-5, 2e-5) for index in range(len(CONFIGS))}
            samples = {variant: [each * random.uniform(1, 1.02) for _ in range(9)] for variant, each in times.items()}
            best = min(times, key=times.get)
            gain = times["0"] / times[best]
            with store.tuning(str(key), info) as job:
                job.set_baseline(Baseline(CONFIGS[0], "0", [label], "agreement"))
                job.add_trials(
                    (i, Trial(config, Status.OK, variant=str(i), usage={"registers": 32 + i}, elapsed_s=i + 1))
                    for i, config in enumerate(CONFIGS)
                )
                job.add_rounds([Round(label, "0", "0", samples)])
                timed = {label: times[best]}, {label: times["0"]}
                job.set_pick(Pick(CONFIGS[int(best)], "faster", gain, (gain * 0.99, gain * 1.01), (), *timed))


def seconds(db, page):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "truetune", "report", db, "-o", page], check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    for keys in map(int, sys.argv[1:] or [30, 1000]):
        with scratch() as folder:
            db, page = Path(folder, "t.db"), Path(folder, "report.html")
            write_store(db, keys)
            took = median(seconds(db, page) for _ in range(REPEATS))
            print(f"{keys:,} keys: {took:.1f} s, {page.stat().st_size / 1e6:.2f} MB", flush=True)
