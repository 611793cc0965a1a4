"""Jobs whose keys are the same on every machine. `python tests/released_jobs.py FILE` tunes them into a store."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from jobs import first_is_default, written

import truetune as tt

SOURCE = """
    void twice(float *y, const float *x, int n, double gain, int *count, char *work, const void *pairs, void *absent) {
      for (int again = 0; again < REPEATS; again++)
        for (volatile int i = 0; i < n; i++) y[i] = gain * x[i];
      ++*count;
    }"""
COMPILER = '#!/bin/sh\n[ "$1" = --version ] && exec echo 1.0\nexec cc "$@"\n'
TABLE = "P,time_ms,status\n1,2.0,ok\n2,1.0,ok\n3,,build_failed\n"


def on_one_processor(patch):
    read_text = Path.read_text
    cpuinfo = "model name : a processor\nflags : none\n"
    patch.setattr(
        Path, "read_text", lambda path, *a, **k: cpuinfo if str(path) == "/proc/cpuinfo" else read_text(path, *a, **k)
    )


def arguments(n):
    x = np.arange(n, dtype=np.float32).reshape(2, -1) / 8
    return {
        "y": tt.Out(np.empty_like(x)),
        "x": x,
        "n": np.int32(n),
        "gain": 2.0,
        "count": tt.InOut(np.zeros(1, np.int32)),
        "work": tt.Scratch(np.zeros(4, np.int8)),
        "pairs": np.zeros(2, [("a", "i4"), ("b", "f4")]),
        "absent": None,
    }


def c_job(folder):
    written(folder / "cc.sh", COMPILER).chmod(0o755)
    kernel = tt.CKernel(written(folder / "k.c", SOURCE), "twice", flags=["-O2"], compiler=str(folder / "cc.sh"))
    return tt.Job(
        kernel,
        first_is_default({"REPEATS": [40, 1, "oops"]}),
        workloads={"n": [2048, 4096], "shape": [(1, 2)], "kind": [np.float32]},
        arguments=arguments,
        reference=lambda x: {"y": 2 * x, "count": [1]},
        tolerance={"y": (1e-5, 1e-6)},
        needs=lambda n: {"blocks": n},
    )


def command_job(folder):
    program = written(folder / "run.sh", '#!/bin/sh\necho "sum 1.5 took $1"\n')
    program.chmod(0o755)
    kernel = tt.Command("./run.sh {T}", env={"MODE": "{T}"}, time=r"took (\S+)", output="stdout")
    kernel.folder = folder
    return tt.Job(kernel, first_is_default({"T": [2, 1]}), tolerance=1e-3)


if __name__ == "__main__":
    from stores import run

    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        on_one_processor(patch)
        for make in (c_job, command_job):
            tt.tune(make(Path(scratch)), db=sys.argv[1])
        run("replay", written(Path(scratch, "table-GPU.csv"), TABLE), "--db", sys.argv[1])
