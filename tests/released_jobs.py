"""Small jobs that every release can run, and what the commands say about them.

To add a release's files to tests/released/, put its `src` on PYTHONPATH and run `python tests/released_jobs.py COMMIT`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

import truetune as tt
from truetune.cli import app

FOLDER = Path(__file__).parent / "released"
C_JOB = """
import numpy as np
import truetune as tt

def arguments(n):
    x = np.arange(n, dtype=np.float32).reshape(2, -1) / 8
    return {{"y": tt.Out(np.empty_like(x)), "x": x, "n": np.int32(n)}}

job = tt.Job(
    tt.CKernel("k.c", "twice", flags=["-O2"], compiler="./cc.sh"),
    tt.Space({{"REPEATS": [80, 40, 20, 0, "oops", 1]}}, default={{"REPEATS": 80}}),
    workloads={{"n": [2048, 4096], "shape": [(1, 2)], "kind": [np.float32]}},
    arguments=arguments,
    reference=lambda x: {{"y": 2 * x}},
    {}
)
"""
FILES = {
    "k.c": """
void twice(float *y, const float *x, int n) {
  for (int again = 0; again < REPEATS; again++)
    for (volatile int i = 0; i < n; i++) y[i] = 2 * x[i];
}""",
    "cc.sh": '#!/bin/sh\n[ "$1" = --version ] && exec echo 1.0\nexec cc "$@"\n',
    "twice.py": C_JOB.format(""),
    "each.py": C_JOB.format('name="each", each=True,'),
    "function.py": """
import numpy as np
import truetune as tt

def function(x, REPEATS):
    return [2 * x for _ in range(REPEATS)][0]

space = tt.Space({"REPEATS": [80, 40, 20, 1]}, default={"REPEATS": 80})
job = tt.Job(tt.Function(function), space, arguments=lambda: {"x": np.arange(4096.0)}, reference=lambda x: 2 * x)
""",
    "table-GPU.csv": "P,time_ms,status\n1,2.0,ok\n2,1.0,ok\n3,,build_failed\n",
    "kernel.py": """
import triton
import triton.language as tl

STEP = tl.constexpr(1)

@triton.jit
def next_after(x):
    return x + STEP

@triton.heuristics({"EVEN": lambda args: args["n"] % 2 in {0}})
@triton.jit
def increment(out, x, n, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, next_after(tl.load(x + at, at < n)), at < n)
""",
    "launch.py": '''
"""Each argument is JSON: a size, the kernel's module, variables and options. Prints what ran, in a line for each."""
import importlib, json, os, sys, warnings
import torch, triton
import truetune as tt

for n, module, variables, options in map(json.loads, sys.argv[1:]):
    os.environ.update(variables)
    configs = [triton.Config({"BLOCK": each}) for each in (16, 32, 64, 512)]
    kernel = tt.autotune(configs, ["n"], **options)(importlib.import_module(module).increment)
    x, out = torch.arange(float(n)), torch.zeros(n)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, x, n)
    assert out[-1] >= n
    said = [str(each.message) for each in caught if each.category is tt.TuningWarning]
    print(json.dumps({"block": kernel.best_config.kwargs["BLOCK"], "warnings": said}))
    for name in variables:
        del os.environ[name]
''',
}
FROM_STORE = {"TRUETUNE_TUNE": "0", "TRUETUNE_DB": "truetune.db"}
FROM_PICKS = {"TRUETUNE_TUNE": "0", "TRUETUNE_DB": "none.db", "TRUETUNE_PICKS": "picks.json"}


def set_up(folder, patch):
    """Write the jobs, and give this machine's processor the name that the stores have for it."""
    for name, text in FILES.items():
        (folder / name).write_text(text)
    (folder / "cc.sh").chmod(0o755)
    read_text, cpuinfo = Path.read_text, "model name : a processor\nflags : none\n"
    patch.setattr(
        Path, "read_text", lambda path, *a, **k: cpuinfo if str(path) == "/proc/cpuinfo" else read_text(path, *a, **k)
    )


def run(*arguments):
    done = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def lines_of(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").stdout.splitlines()]


def python(*arguments, interpreted=True):
    variables = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    done = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def launched(*launches):
    return [json.loads(line) for line in python("launch.py", *map(json.dumps, launches)).splitlines()]


def compiled_source(module):
    """Return the hash by which a store names the kernel on a GPU. `module` defines it in the release at hand."""
    code = f"import kernel, {module} as m; print(m.kernel_fingerprint(kernel.increment))"
    return python("-c", code, interpreted=False).strip()


def tools():
    """Return what the hash of a Triton kernel depends on, besides its source."""
    return [*sys.version_info[:2], version("triton"), os.uname().machine]


def report_cells():
    run("report", "truetune.db", "-o", "report.html")
    return re.findall(r"<td[^>]*>(.*?)</td>", Path("report.html").read_text())


def checked(job):
    (found,) = lines_of("check", f"{job}.py")
    return {name: found[name] for name in ("job", "device", "pick", "status", "changed", "verified", "stored_times")}


def record(commit):
    is_first = not hasattr(tt, "Function")
    jobs = ["twice"] if is_first else ["twice", "each", "function"]
    for job in jobs:
        run("tune", f"{job}.py", "--strategy", "exhaustive")
    run("replay", "table-GPU.csv", "--db", "truetune.db")
    launched(*([n, "kernel", {"TRUETUNE_DB": "truetune.db"}, {}] for n in (1024, 2048)))
    run("export", "truetune.db", "-o", "picks.json")
    shutil.copy("truetune.db", FOLDER / f"store-{commit}.db")
    shutil.copy("picks.json", FOLDER / f"picks-{commit}.json")
    gave = {
        "analyze": lines_of("analyze", "truetune.db"),
        "report": report_cells(),
        "csv": run("export", "truetune.db", "--job", "twice", "--format", "csv").stdout,
        "check": {job: checked(job) for job in jobs},
        "decorator": launched(*([n, "kernel", each, {}] for each in (FROM_STORE, FROM_PICKS) for n in (1024, 4096))),
        "compiled_source": compiled_source(f"truetune.backends.triton.{'compiling' if is_first else 'identity'}"),
        "tools": tools(),
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in gave.items())
    (FOLDER / f"gave-{commit}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUETUNE_CACHE_DIR", f"{scratch}/cache")
        set_up(Path(scratch), patch)
        record(sys.argv[1])
