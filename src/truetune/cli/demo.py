"""`truetune demo`."""

import sys
from importlib.util import find_spec
from pathlib import Path

from truetune.cli.flags import Flags, with_flags


@with_flags
def demo(flags: Flags) -> None:
    """Tune a bundled kernel: in CUDA if there is a GPU, else in C."""
    from truetune.cli.runner import run_jobs
    from truetune.demo import c_job, cuda_job
    from truetune.devices.cuda.devices import find_gpus

    on_gpu = find_spec("cuda") is not None and bool(find_gpus())
    if not on_gpu and Path("/dev/nvidiactl").exists() and find_spec("cuda") is None:
        print("To tune on this machine's GPU, install truetune with its extra: truetune[cuda].", file=sys.stderr)
    run_jobs([cuda_job() if on_gpu else c_job()], flags, flags.db)
