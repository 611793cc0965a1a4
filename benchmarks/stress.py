"""Runs that are killed, share a store, fill a disk or go on for long. Each part asserts what must hold.

python benchmarks/stress.py [killed] [crowded] [full_disk] [read_only] [long] [leaks] [through_ray]

The job is a C kernel. STRESS_JOB=function makes it a Python function, and STRESS_JOB=each gives the kernel a pick on
each of three sizes. With the first, `leaks` tunes a CUDA kernel if there is a GPU; nothing else needs one.
"""

import ctypes
import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from pathlib import Path
from random import Random

from harness.commands import BENCHMARKS, caches_in, run_parts, scratch

from truetune.devices.cuda.devices import find_gpus
from truetune.store import Store

KERNEL = BENCHMARKS.parent / "tests" / "kernels" / "wait.c"
KIND = os.environ.get("STRESS_JOB", "kernel")
JOB = """
import time

import numpy as np
import truetune as tt

values = np.random.default_rng(0).random(1024, np.float32)


def twice(y, x, MICROS, TAG):
    end = time.perf_counter() + MICROS / 1e6
    y[:] = 2 * x
    y[0] *= TAG % 10 != 7
    while time.perf_counter() < end:
        pass


kernel = tt.CKernel({kernel!r}, "twice", flags=["-DEXTRA=if (TAG % 10 == 7) y[0] = 0"])
job = tt.Job(
    tt.Function(twice) if {kind!r} == "function" else kernel,
    tt.Space({{"MICROS": [400, 100], "TAG": range({tags})}}, default={{"MICROS": 400, "TAG": 0}}),
    workloads={{"n": [64, 256, 1024] if {kind!r} == "each" else [1024]}},
    each={kind!r} == "each",
    arguments=lambda n: {{"y": tt.Out(values[:n]), "x": values[:n], "n": n}},
    name={name!r},
)
"""
# Each config has a launch of its own, so it is a variant of its own, and one in ten is a new binary.
CUDA_JOB = """
import numpy as np
import truetune as tt

x = np.random.default_rng(0).random(1024, np.float32)
job = tt.Job(
    tt.CudaKernel("twice.cu", "twice", grid=lambda SPARE: 8 + SPARE, block=128),
    tt.Space({{"TAG": range({tags}), "SPARE": range(10)}}, default={{"TAG": 0, "SPARE": 0}}),
    arguments={{"y": tt.Out(x), "x": x, "n": 1024}},
)
"""
CUDA_KERNEL = """
__global__ void twice(float *y, const float *x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n && n > TAG - 5000) y[i] = 2 * x[i];
}
"""
WHOLE = "--strategy", "exhaustive"
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
# Prints what the process still holds once the command has returned.
COUNTING = """
import json, os, resource, sys, threading, time
from truetune.cli import app
start, before = time.process_time(), len(os.listdir("/proc/self/fd"))
app(sys.argv[1:], standalone_mode=False)
descriptors, peak = len(os.listdir("/proc/self/fd")) - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([time.process_time() - start, peak / 1024, descriptors, threading.active_count() - 1]))
"""


def job_in(folder, tags, name="job"):
    path = Path(folder, f"{name}.py")
    path.write_text(JOB.format(kernel=str(KERNEL), tags=tags, name=name, kind=KIND))
    return path


def start(folder, *arguments, program=("-m", "truetune"), file_limit=None, stdout=subprocess.PIPE, **variables):
    """Start a command whose temporary files, and whose processes, can be told by the folder."""

    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)  # so that root too obeys permissions
        if file_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

    if file_limit:
        variables["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would keep a .pyc file that the limit had cut short
    Path(folder, "tmp").mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments), "--json"],
        cwd=folder,
        env=caches_in(folder) | {"TMPDIR": f"{folder}/tmp"} | variables,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=prepare,
    )


def result_of(run):
    printed, said = run.communicate()
    assert run.returncode == 0, said
    return json.loads(printed)


def stored(folder):
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(f"{folder}/truetune.db")) as sql:
        return set(sql.execute("SELECT config, status, elapsed_s FROM trials"))
    return set()


def processes(folder):
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"TMPDIR={folder}/".encode() in environment.read_bytes():
                yield environment.parent


def one_error(run):
    said = run.communicate()[1]
    *progress, error = said.splitlines()
    assert run.returncode == 2 and error.startswith("error: "), said
    assert all(line.startswith("job: ") for line in progress), said
    return error


def assert_nothing_left(folder):
    deadline = time.monotonic() + 10
    while found := [*Path(folder, "tmp").iterdir(), *processes(folder)]:
        assert time.monotonic() < deadline, found
        time.sleep(0.05)


def assert_right(result, tags):
    assert len(result["trials"]) == 2 * tags
    for trial in result["trials"]:
        assert trial["status"] == ("wrong" if trial["config"]["TAG"] % 10 == 7 else "ok"), trial
    assert (result["verdict"], result["best"]["MICROS"]) == ("faster", 100)
    if KIND == "each":
        assert [each["best"]["MICROS"] for each in result["picks"]] == [100] * 3


def stop_at_random(folder, job, random, early):
    """Return whether the signal came before the run's end. An early one comes while it starts and makes the store."""
    run = start(folder, "tune", job, *WHOLE, stdout=subprocess.DEVNULL)  # a result would fill a pipe
    if not early:
        run.stderr.readline()  # the first line of progress
    time.sleep(random.uniform(0, 3 if KIND == "each" and not early else 1.5))  # its first trial ends later
    run.send_signal(signal.SIGKILL if early else random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
    said = run.communicate()[1]
    assert "Traceback" not in said, said
    assert_nothing_left(folder)
    return run.returncode != 0


def killed(runs=30, tags=500):
    """A job that finishes before enough runs were stopped is begun again with an empty store."""
    random, stopped, reused = Random(0), 0, 0
    while stopped < runs:
        with scratch() as folder:
            job, finished = job_in(folder, tags), set()
            while stopped < runs:
                was_stopped = stop_at_random(folder, job, random, early=stopped < runs // 5)
                before, finished = finished, stored(folder)
                assert before <= finished, "a finished trial was lost or run again"
                if not was_stopped:
                    break
                stopped += 1
            result = result_of(start(folder, "tune", job, *WHOLE))
            assert_right(result, tags)
            assert result["reused"] == len(finished)
            reused += len(finished)
    print(f"{stopped} runs stopped; all {reused} finished trials were reused")


def crowded(tags=10):
    for names, what in (("aaaa", "one job"), ("abcd", "four jobs")):
        with scratch() as folder:
            jobs = [job_in(folder, tags, name) for name in names]
            results = [result_of(run) for run in [start(folder, "tune", job) for job in jobs]]
            for result in results:
                assert_right(result, tags)
            assert_nothing_left(folder)
        measured = [result["measured"] for result in results]
        assert sum(measured) == 2 * tags * len(set(names))
        print(f"4 processes, {what} of {2 * tags} configs: measured {measured}")


def full_disk(tags=20):
    """A limit on each file's size stands in for the disk. Two are met as the store is made, and two as it grows."""
    with scratch() as folder, Store(path := Path(folder, "empty.db")):
        empty = path.stat().st_size // 1024
    for kilobytes in (1, empty // 2, empty + 2, empty + 6):
        with scratch() as folder:
            job = job_in(folder, tags)
            error = one_error(start(folder, "tune", job, file_limit=1024 * kilobytes))
            assert "damaged" not in error, error
            assert_nothing_left(folder)
            finished, result = stored(folder), result_of(start(folder, "tune", job))
            assert_right(result, tags)
            assert result["reused"] == len(finished)
        print(f"{kilobytes} kB: {len(finished)} trials kept; {error}")
    assert finished, "the disk was full before any trial ended, so nothing was shown to be kept"


def read_only(tags=5):
    with scratch() as folder:
        job, cache = job_in(folder, tags), Path(caches_in(folder)["TRUETUNE_CACHE_DIR"])
        cache.mkdir(0o555)
        assert_right(result_of(start(folder, "tune", job, "--db", "empty.db")), tags)
        assert not any(cache.iterdir()), "the folder could be written after all"
        error = one_error(start(folder, "tune", job, "--db", cache / "truetune.db"))
        cache.chmod(0o755)
        result_of(start(folder, "tune", job, "--db", "filling.db"))
        subprocess.run(["chmod", "-R", "a-w", cache], check=True)
        result = result_of(start(folder, "tune", job, "--db", "filled.db"))
        assert_right(result, tags)
        assert result["seconds"]["build"] == 0
        assert_nothing_left(folder)
    print(f"a read-only cache is done without if empty, and used if filled. A store in it: {error}")


def long():
    random = Random(0)
    rows = [f"{a},{b},{random.uniform(1, 9):.4f},ok" for a in range(100) for b in range(100)]
    costs = {}
    with scratch() as folder:
        space = Path(folder, "random-none.csv")
        space.write_text("\n".join(["A,B,time_ms,status", *rows]))
        for budget in (1, 1000, 10_000):
            flags = "--strategy", "random", "--seed", 0, "--budget", budget, "--db", f"{budget}.db"
            printed, said = start(folder, "replay", space, *flags, program=("-c", COUNTING)).communicate()
            assert printed, said
            result, (seconds, megabytes, descriptors, threads) = map(json.loads, printed.splitlines())
            assert (result["measured"], descriptors, threads) == (budget, 0, 0)
            assert_nothing_left(folder)
            size = os.path.getsize(f"{folder}/{budget}.db") / 2**20
            print(f"{budget:>6,} trials: {seconds:.2f} s of CPU, {megabytes:.0f} MB at most, a store of {size:.2f} MB")
            costs[budget] = seconds, megabytes, size
    for what, few, many in zip(("time", "memory", "store"), costs[1000], costs[10_000], strict=True):
        assert many <= 10 * few, f"the {what} grows faster than the trials"


def device_megabytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def held(folder, on_gpu):
    """Return what a run's processes hold now. Descriptors are those of the process with the most."""
    descriptors, pages = [], []
    for process in processes(folder):
        with suppress(OSError):
            descriptors.append(len(os.listdir(process / "fd")))
            pages.append(int((process / "statm").read_text().split()[1]))
    return {
        "processes": len(pages),
        "descriptors": max(descriptors, default=0),
        "temporary files": sum(len(names) for _, _, names in os.walk(f"{folder}/tmp")),
        "MB": sum(pages) * resource.getpagesize() >> 20,
        "device MB": device_megabytes() if on_gpu else 0,
    }


def leaks():
    """Real builds and launches. What a run holds at its peak must not grow with its trials."""
    on_gpu, peaks = KIND == "kernel" and bool(find_gpus()), []
    idle = device_megabytes() if on_gpu else 0
    for trials in (1000, 10_000) if on_gpu else (300, 1500):
        with scratch() as folder:
            job = job_in(folder, trials // 2)
            if on_gpu:
                job.write_text(CUDA_JOB.format(tags=trials // 10))
                Path(folder, "twice.cu").write_text(CUDA_KERNEL)
            run, seen = start(folder, "tune", job, *WHOLE, TRUETUNE_CACHE_MB="1"), []
            with ThreadPoolExecutor(1) as thread:
                ending = thread.submit(result_of, run)
                while not wait([ending], 0.25).done:
                    seen.append(held(folder, on_gpu))
            result = ending.result()
            assert result["measured"] == trials
            assert_nothing_left(folder)
            cached = sum(file.stat().st_size for file in Path(folder).glob("truetune_cache_dir/builds/*/*")) / 2**20
        peaks.append({name: max(each[name] for each in seen) for name in seen[0]})
        stages = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in result["seconds"].items())
        print(f"{trials:>6,} trials: {stages}; a cache of {cached:.2f} MB; at most {peaks[-1]}")
        assert cached <= 1.05 and (cached > 0 or KIND == "function")
    few, many = peaks
    assert all(many[name] <= 1.5 * few[name] + 8 for name in few)
    assert not on_gpu or device_megabytes() <= idle + 8


def through_ray(tags=10):
    with scratch() as folder:
        job, short = job_in(folder, tags), {"RAY_TMPDIR": folder}  # the path of a socket may not be long
        first, again = (result_of(start(folder, "tune", job, "--ray", "local", **short)) for _ in range(2))
        assert_right(first, tags)
        assert (first["measured"], again["measured"]) == (2 * tags, 0)
        assert_nothing_left(folder)
    print(f"{2 * tags} configs through Ray, and all reused by a second run")


if __name__ == "__main__":
    run_parts([killed, crowded, full_disk, read_only, long, leaks, through_ray])
