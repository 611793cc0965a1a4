"""OpenCL, Fortran and energy, beside Kernel Tuner 1.5. Usage: science.py [opencl] [pocl] [fortran] [energy] [equal]

`pocl` and `fortran` are meant for 2 cores, and the others need a GPU. With EVERY=N in the environment, Kernel Tuner
tunes one in N of the configs, and its whole time is estimated from those. By default N is 1, and 24 for `energy`.
"""

import os
import time
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from false_wins import InThisProcess
from harness import EXAMPLES, HERE, caches_in, kernel_tuner, opened, ours, run_works, scratch, whole_wall

import truetune as tt
from truetune.core.config import Config
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.stats.samples import center
from truetune.store import Store

_LONG_S, _JUDGED, _RUNS = 2.0, 5, 20


@contextmanager
def beside_kernel_tuner(job, target, *flags, every=1, **settings):
    """Tune with both from empty caches, and print the ratio. Inside the block, our builds are still cached."""
    every = int(os.environ.get("EVERY", every))
    with scratch() as folder, scratch() as other:
        mine = ours(job, folder, "--strategy", "exhaustive", *flags)
        stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in mine["seconds"].items())
        print(mine["device"], dict(Counter(trial["status"] for trial in mine["trials"])), mine["warnings"])
        print(f"truetune: {mine['wall']:.2f} s ({stages})")
        print(f"our pick {mine['best']}: {mine['verdict']}, {mine['speedup']:.3f}x {mine['interval']}", flush=True)
        theirs = kernel_tuner(job, other, every=every, **settings)
        wall, how = whole_wall(theirs, len(mine["trials"]) if every > 1 else 0)
        print(
            f"Kernel Tuner: {wall:.1f} s{how}; wall time ratio {wall / mine['wall']:.2f} (target {target})", flush=True
        )
        with patch.dict(os.environ, caches_in(folder)):
            yield mine, theirs


def by_time(job, target, **settings):
    with beside_kernel_tuner(job, target, **settings) as (mine, theirs):
        rival, whose = theirs["best"], "its pick"
        if len(theirs["costs"]) < len(mine["trials"]):  # it could not have picked better than the best of all
            runner, variants = opened(job, [each["config"] for each in mine["trials"]])
            samples = runner.time(variants * 5, 10)
            best = min(range(len(variants)), key=lambda index: center(samples[index :: len(variants)]))
            rival, whose = variants[best].config, "the best of all, timed afresh,"
        runner, variants = opened(job, [mine["best"], rival])
        assert len(variants) == 1 + (mine["best"] != rival), "a pick does not work"
        samples = runner.time(variants * 60, 10)
    times = [center(samples[index :: len(variants)]) for index in range(len(variants))]
    print(f"our pick takes {times[0] * 1e3:.3f} ms, {times[0] / times[-1]:.3f} of the time of {whose} {rival}")


def opencl():
    by_time(EXAMPLES / "gemm_opencl/job.py", 6, block_size_names=["BX", "BY"])


def pocl():
    by_time(EXAMPLES / "gemm_opencl/cpu.py", 1.5, block_size_names=["BX", "BY"])


def fortran():
    by_time(EXAMPLES / "stencil_fortran/job.py", 1.5)


def energy():
    """Long windows judge the pick and its nearest rivals. They are read here, apart from truetune's own meter."""
    job, settings = EXAMPLES / "gemm/job.py", {"energy": True, "block_size_names": ["BX", "BY"]}
    with beside_kernel_tuner(job, 10, "--objective", "energy", every=24, **settings) as (mine, _):
        measured = sorted((e for e in mine["trials"] if "joules" in e), key=lambda e: sum(e["joules"].values()))
        fastest = max(mine["trials"], key=lambda each: each["score"] or 0)
        rivals = [each["config"] for each in (fastest, *measured[:_JUDGED])]
        runner, variants = opened(job, [mine["best"], *rivals])
        joules = {each.config: long_window(runner, each) for each in variants}
    for config, each in joules.items():
        print(f"{config.label}: {each * 1e3:.1f} mJ")
    print(f"{len(measured)} configs got a window; we gave our pick {mine['joules']}")
    print(f"pick / least: {joules[Config(mine['best'])] / min(joules.values()):.3f} (target 1.03)")


def long_window(runner, variant):
    """Return the joules of a launch: the counter's rise between two steps 2 s apart, over the launches in that time."""
    import pynvml

    from truetune.devices.cuda.driver import cu, ok

    pynvml.nvmlInit()
    handle, launch, steps, launches = pynvml.nvmlDeviceGetHandleByIndex(0), runner._step(variant), [], 0
    start, batch = time.perf_counter(), max(1, int(0.008 / center(runner.time([variant] * 3, 10))))
    last = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    while len(steps) < 2 or steps[-1][0] - steps[0][0] < _LONG_S:
        for _ in range(batch):
            launch()
        now = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)  # while they run
        ok(cu.cuCtxSynchronize())
        launches += batch
        if now != last and time.perf_counter() > start + 0.15:
            steps.append((time.perf_counter(), now, launches))
        last = now
    return (steps[-1][1] - steps[0][1]) / 1e3 / (steps[-1][2] - steps[0][2])


def equal():
    kernel = tt.CudaKernel(HERE / "jobs/equal.cu", "smooth", grid=2**16, block=256)
    x, verdicts = np.random.default_rng(0).standard_normal(2**24, np.float32), Counter()
    for run in range(_RUNS):
        space = tt.Space({"TAG": [0, 1]}, default={"TAG": run % 2})
        job = tt.Job(kernel, space, arguments={"y": tt.Out(x), "x": x, "n": np.int32(x.size)})
        with Store() as store:
            (result,) = Session(store, InThisProcess()).tune(job, Options(seed=run, objective="energy"))
        assert len({trial.variant for trial in result.trials}) == 2
        verdicts[result.verdict] += 1
        print(run, result.verdict, [trial.joules for trial in result.trials], flush=True)
    print(
        f"two equal variants of {result.times[''] * 1e6:.0f} us by energy: {dict(verdicts)} (target: at most 1 faster)"
    )


if __name__ == "__main__":
    run_works([opencl, pocl, fortran, energy, equal])
