"""Runs that are killed, share a store, fill a disk or go on for long. Each work asserts what must hold.

python benchmarks/stress.py [killed] [crowded] [full_disk] [long]
"""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from random import Random

from harness import HERE, caches_in, run_works, scratch

KERNEL = HERE.parent / "tests" / "kernels" / "wait.c"
JOB = """
import numpy as np
import truetune as tt

x = np.random.default_rng(0).random(1024, np.float32)
job = tt.Job(
    tt.CKernel({kernel!r}, "twice", flags=["-DEXTRA=if (TAG % 10 == 7) y[0] = 0"]),
    tt.Space({{"MICROS": [400, 100], "TAG": range({tags})}}, default={{"MICROS": 400, "TAG": 0}}),
    arguments={{"y": tt.Out(x), "x": x, "n": 1024}},
    name={name!r},
)
"""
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
    path.write_text(JOB.format(kernel=str(KERNEL), tags=tags, name=name))
    return path


def start(folder, *arguments, program=("-m", "truetune"), file_limit=None):
    """Start a command whose temporary files, and whose processes, can be told by the folder."""

    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if file_limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))

    Path(folder, "tmp").mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments), "--json"],
        cwd=folder,
        env=caches_in(folder) | {"TMPDIR": f"{folder}/tmp"},
        stdout=subprocess.PIPE,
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


def leftovers(folder):
    found = list(Path(folder, "tmp").iterdir())
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [environment.parent] * (f"TMPDIR={folder}/".encode() in environment.read_bytes())
    return found


def assert_nothing_left(folder):
    deadline = time.monotonic() + 10
    while found := leftovers(folder):
        assert time.monotonic() < deadline, found
        time.sleep(0.05)


def assert_right(result, tags):
    assert len(result["trials"]) == 2 * tags
    for trial in result["trials"]:
        assert trial["status"] == ("wrong" if trial["config"]["TAG"] % 10 == 7 else "ok"), trial
    assert (result["verdict"], result["best"]["MICROS"]) == ("faster", 100)


def killed(runs=30, tags=150):
    random, finished, stopped = Random(0), set(), 0
    with scratch() as folder:
        job = job_in(folder, tags)
        for _ in range(runs):
            run = start(folder, "tune", job)
            run.stderr.readline()  # the first line of progress
            time.sleep(random.uniform(0, 1.5))
            run.send_signal(random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            said = run.communicate()[1]
            assert "Traceback" not in said, said
            assert_nothing_left(folder)
            before, finished = finished, stored(folder)
            assert before <= finished, "a finished trial was lost or run again"
            stopped += run.returncode != 0
        result = result_of(start(folder, "tune", job))
        assert_right(result, tags)
        assert result["reused"] == len(finished)
    print(f"{stopped} of {runs} runs stopped; all {len(finished)} trials that they finished were reused")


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
    """A limit on each file's size stands in for the disk."""
    for kilobytes in (1, 50, 150, 300):
        with scratch() as folder:
            job = job_in(folder, tags)
            run = start(folder, "tune", job, file_limit=1024 * kilobytes)
            said = run.communicate()[1]
            assert run.returncode == 2 and "Traceback" not in said, said
            assert_nothing_left(folder)
            finished, result = stored(folder), result_of(start(folder, "tune", job))
            assert_right(result, tags)
            assert result["reused"] == len(finished)
        print(f"{kilobytes} kB: {len(finished)} trials kept; {said.splitlines()[-1]}")


def long():
    random = Random(0)
    rows = [f"{a},{b},{random.uniform(1, 9):.4f},ok" for a in range(100) for b in range(100)]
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


if __name__ == "__main__":
    run_works([killed, crowded, full_disk, long])
