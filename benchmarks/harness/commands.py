"""Running each tuner as a user would. This imports nothing of truetune, so that a peer's process can use it too."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

BENCHMARKS = Path(__file__).absolute().parents[1]
JOBS, EXAMPLES = BENCHMARKS / "jobs", BENCHMARKS.parent / "examples"


def scratch():
    return tempfile.TemporaryDirectory(prefix="truetune-benchmark-", ignore_cleanup_errors=True)


def caches_in(folder):
    """Return an environment in which every compiler's cache is in this folder."""
    names = ("TRUETUNE_CACHE_DIR", "CUDA_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    names += ("POCL_CACHE_DIR", "XDG_CACHE_HOME")  # the latter is pyopencl's
    return os.environ | {name: f"{folder}/{name.lower()}" for name in names}


def timed(arguments, folder, environment=None):
    """Run a Python program that prints JSON last. Return that, with the program's whole wall time as `wall`."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment or caches_in(folder),
        capture_output=True,
        text=True,
    )
    wall = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(f"{arguments} failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"wall": wall}


class Ended(NamedTuple):
    status: int | None  # None if it was stopped at its limit
    printed: str
    errors: str
    seconds: float


def limited(arguments, limit_s, environment, folder=None):
    """Run a Python program for so many seconds at most, and then end its whole process group."""
    start = time.monotonic()
    # Files, since a child that outlives the program would hold a pipe open.
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as errors:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=printed, stderr=errors, start_new_session=True
        )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            end_group(process)
        return Ended(status, _text_of(printed), _text_of(errors), time.monotonic() - start)


def _text_of(file):
    file.seek(0)
    return file.read().decode(errors="replace")


def end_group(process):
    """Kill a process that was started in a new session, with its children."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def tuned(job, folder, *flags):
    """Return the result of `truetune tune`, with its store and caches in this folder."""
    return timed(["-m", "truetune", "tune", job, "--json", *flags], folder)


def stages_of(result):
    return ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in result["seconds"].items())


def run_parts(parts):
    """Run the functions that the command line names, or all of them."""
    by_name = {part.__name__: part for part in parts}
    names = sys.argv[1:] or list(by_name)
    if not by_name.keys() >= set(names):
        sys.exit(f"{sys.modules['__main__'].__doc__.strip()}\n\nChoose among: {', '.join(by_name)}")
    for name in names:
        start = time.perf_counter()
        by_name[name]()
        print(f"[{name} took {time.perf_counter() - start:.0f} s]", flush=True)
