"""Tunes a truetune job file with Kernel Tuner, at its usual settings and without checking outputs.

Usage: peer.py JOB SETTINGS, where SETTINGS is JSON: further arguments of `tune_kernel`. Two are this script's own:
`energy` tunes by NVML's observer, and `every` tunes only a random one in so many of the configs.
"""

import json
import random
import re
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
TIMED_FORTRAN = """
  function timed(new, old, n, rate) result(milliseconds)
    use omp_lib
    integer, value :: n
    real(8), value :: rate
    real(8) :: new(*), old(*), start
    real(4) :: milliseconds
    start = omp_get_wtime()
    call diffuse(new, old, n, rate)
    milliseconds = 1e3 * (omp_get_wtime() - start)
  end function
end module"""


def with_local_arrays(source):
    """Kernel Tuner cannot size a `__local` argument by the config, so the GEMM declares its tiles itself."""
    declared = ") {\n  __local float a_tile[BM * BK], b_tile[BK * BN];"
    return source.replace(", __local float *a_tile, __local float *b_tile) {", declared)


def main(path, settings):
    sys.modules["torch"] = None  # it would spend seconds importing torch, which it does not need here
    from kernel_tuner import tune_kernel

    from truetune.core.calls import resolve

    with jobs_in(Path(path)) as (job,):
        kernel, values = job.kernel, job.workloads[0].values
        arguments = [getattr(each, "array", each) for each in resolve(job.arguments, values, "arguments").values()]
    name, source = kernel.name, kernel.path.read_text()
    if isinstance(kernel, tt.CKernel) and kernel.language == "fortran":
        name, source, size = "timed", source[source.index("module") :].replace("end module", TIMED_FORTRAN), 1
        arguments = [each.T if isinstance(each, np.ndarray) else each for each in arguments]
        settings |= {"lang": "C", "compiler": "gfortran", "compiler_options": ["-O3", *kernel.flags]}
    elif isinstance(kernel, tt.CKernel):
        name, source, size = "timed", source.replace("restrict", "__restrict__") + TIMED, 1
        settings |= {"lang": "C", "compiler_options": ["-O3", *kernel.flags]}
    else:

        def size(config):
            return resolve(kernel.grid, config | values, "grid")

        settings |= {"lang": "nvcuda", "grid_div_x": [], "grid_div_y": [], "compiler_options": list(kernel.flags)}
    if isinstance(kernel, tt.OpenCLKernel):
        from truetune.devices.opencl.devices import find_devices, handle_of
        from truetune.devices.opencl.driver import cl

        platform = handle_of(find_devices(kernel.platform, kernel.device)[0]).platform
        source = with_local_arrays(source)
        settings |= {"lang": "OpenCL", "platform": cl.get_platforms().index(platform)}
    objective = "nvml_energy" if settings.pop("energy", False) else "time"
    if objective != "time":
        from kernel_tuner.observers.nvml import NVMLObserver, nvml

        nvml.restore_defaults = lambda self: None  # it would set the GPU's power limit
        settings |= {"observers": [NVMLObserver([objective], device=0)], "objective": objective}
        settings |= {"objective_higher_is_better": False}
    parameters = {name: list(each) for name, each in job.space.parameters.items()}
    # Kernel Tuner's rules know only the parameters, so each axis is replaced by its value.
    rules = [re.sub(r"\w+", lambda word: str(values.get(word[0], word[0])), rule) for rule in job.space.where] or None
    if (every := settings.pop("every", 1)) > 1:
        sample = {tuple(each.values()) for each in random.Random(0).sample(list(job.space), job.space.size // every)}

        def rules(config):
            return tuple(config[name] for name in parameters) in sample

    results, _ = tune_kernel(name, source, size, arguments, parameters, restrictions=rules, quiet=True, **settings)
    costs = [sum(row.get(f"{each}_time", 0) for each in ("compile", "benchmark")) / 1e3 for row in results]
    trials = [
        {
            "config": {name: np.asarray(row[name]).item() for name in parameters},
            "seconds": float(row["time"]) / 1e3,
            "objective": float(row[objective]),
            "at": datetime.fromisoformat(row["timestamp"]).timestamp() - STARTED,
        }
        for row in results
        if isinstance(row.get("time"), float | np.floating) and "__error__" not in row
    ]
    best = min(trials, key=lambda trial: trial["objective"])
    compiling = sum(row.get("compile_time", 0) for row in results) / 1e3
    found = {"best": best["config"], "seconds": best["seconds"], "compiling": compiling, "trials": trials}
    print(json.dumps(found | {"costs": costs}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
