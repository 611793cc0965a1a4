"""Tunes a truetune job file with Kernel Tuner, at its usual settings and without checking outputs.

Usage: peer.py JOB SETTINGS, where SETTINGS is JSON: further arguments of `tune_kernel`.
"""

import json
import sys
import time
from datetime import datetime
from pathlib import Path

import numpy as np

import truetune as tt
from truetune.cli.jobfile import jobs_in

STARTED = time.time()

# Kernel Tuner has a C function time itself.
TIMED = """
#include <time.h>
float timed(float *c, float *a, float *b, int n) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  matmul(c, a, b, n);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6;
}
"""


def main(path, settings):
    sys.modules["torch"] = None  # it would spend seconds importing torch, which it does not need here
    from kernel_tuner import tune_kernel

    from truetune.core.calls import resolve

    with jobs_in(Path(path)) as (job,):
        kernel, values = job.kernel, job.workloads[0].values
        arguments = [getattr(each, "array", each) for each in resolve(job.arguments, values, "arguments").values()]
    name, source = kernel.name, kernel.path.read_text()
    if isinstance(kernel, tt.CKernel):
        name, source, size = "timed", source.replace("restrict", "__restrict__") + TIMED, 1
        settings |= {"lang": "C", "compiler_options": ["-O3", *kernel.flags]}
    else:

        def size(config):
            return resolve(kernel.grid, config | values, "grid")

        settings |= {"lang": "nvcuda", "grid_div_x": [], "grid_div_y": [], "compiler_options": list(kernel.flags)}
    parameters = {name: list(each) for name, each in job.space.parameters.items()}
    results, _ = tune_kernel(
        name, source, size, arguments, parameters, restrictions=list(job.space.where) or None, quiet=True, **settings
    )
    trials = [
        {
            "config": {name: np.asarray(row[name]).item() for name in parameters},
            "seconds": float(row["time"]) / 1e3,
            "at": datetime.fromisoformat(row["timestamp"]).timestamp() - STARTED,
        }
        for row in results
        if isinstance(row.get("time"), float | np.floating) and "__error__" not in row
    ]
    best = min(trials, key=lambda trial: trial["seconds"])
    compiling = sum(row.get("compile_time", 0) for row in results) / 1e3
    print(json.dumps({"best": best["config"], "seconds": best["seconds"], "compiling": compiling, "trials": trials}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
