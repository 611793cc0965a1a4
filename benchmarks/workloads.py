"""Jobs with very many workloads. Usage: workloads.py [small] [small_gpu] [large_gpu]"""

import resource
import time

import numpy as np
from harness import HERE, run_works

import truetune as tt

GPU_KERNEL = tt.CudaKernel(HERE / "jobs/equal.cu", "smooth", grid=lambda n: -(-n // 256), block=256)


def run(kernel, sizes):
    values = np.random.default_rng(0).random(max(sizes), np.float32)
    job = tt.Job(
        kernel,
        tt.Space({"TAG": [0, 1]}, default={"TAG": 0}),
        workloads={"n": sizes},
        arguments=lambda n: {"y": tt.Out(values[:n]), "x": values[:n], "n": np.int32(n)},
    )
    start, result = time.perf_counter(), tt.tune(job)
    assert len(result.times) == len(sizes) and all(trial.status == "ok" for trial in result.trials)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{len(sizes):,} workloads with {8 * sum(sizes) / 2**30:.2f} GiB of arrays on {result.device}: ", end="")
    print(f"{time.perf_counter() - start:.1f} s, peak {peak} MB; {result.checked}")


def small():
    run(tt.CKernel(HERE / "jobs/sine.c", "sine"), range(100, 3100))


def small_gpu():
    run(GPU_KERNEL, range(100, 3100))


def large_gpu():
    """All but 2 GiB of the device are taken first, so that the arrays exceed it without filling the host."""
    from truetune.devices.cuda.context import gpu_for
    from truetune.devices.cuda.devices import find_gpus
    from truetune.devices.cuda.driver import cu, ok

    gpu_for(find_gpus()[0])
    taken = ok(cu.cuMemAlloc(ok(cu.cuMemGetInfo())[0] - (2 << 30)))
    run(GPU_KERNEL, range(2**21, 2**21 + 200))
    ok(cu.cuMemFree(taken))


if __name__ == "__main__":
    run_works([small, small_gpu, large_gpu])
