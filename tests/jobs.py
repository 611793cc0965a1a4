"""Small jobs that many tests share."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from scripted import ScriptedKernel

import truetune as tt

KERNELS = Path(__file__).parent / "kernels"
EXAMPLES = Path(__file__).parents[1] / "examples"


def doubling(n=1024):
    x = np.random.default_rng(0).random(n, np.float32)
    return {"y": tt.Out(np.empty_like(x)), "x": x, "n": np.int32(n)}


def doubled(x):
    return {"y": 2 * x}


def first_is_default(parameters):
    return tt.Space(parameters, default={name: values[0] for name, values in parameters.items()})


def doubling_job(kernel, parameters, **options):
    space = parameters if isinstance(parameters, tt.Space) else first_is_default(parameters)
    return tt.Job(kernel, space, **{"arguments": doubling, "reference": doubled} | options)


def waiting_job(micros, flags=(), **options):
    return doubling_job(ScriptedKernel(KERNELS / "wait.c", "twice", flags=flags), {"MICROS": micros}, **options)


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def job_file(folder, body):
    """Write a job file that can use everything in this module."""
    start = f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\nfrom jobs import *\n"
    return written(folder / "job.py", start + textwrap.dedent(body))


def command(*arguments):
    return [sys.executable, "-m", "truetune", *map(str, arguments)]


def cli(*arguments, cwd):
    return subprocess.run(command(*arguments), cwd=cwd, capture_output=True, text=True, timeout=300)


def cli_json(*arguments, cwd):
    done = cli(*arguments, "--json", cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def statuses(result, name):
    return {trial.config[name]: trial.status for trial in result.trials}


def opencl_device(kind):
    """Return the OpenCL device of a kind, "cpu" or "gpu", or skip the test."""
    import pytest

    try:
        from truetune.devices.opencl.devices import find_devices

        return find_devices(None, f"({kind})")[0]
    except tt.InputError:
        pytest.skip(f"needs pyopencl, and an OpenCL driver for a {kind}")
