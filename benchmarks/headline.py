"""The README's GPU figures beside their peers, in under 9 minutes. Usage: headline.py [STEP ...]

Each step is another script of this folder, run with empty caches and stopped at its limit. The limits are planned for
16 cores and a Hopper GPU. The peers come with `uv sync --group bench`, and torch and Triton must be installed.
"""

import argparse
import sys
from textwrap import indent
from typing import NamedTuple

from harness.commands import BENCHMARKS, caches_in, limited, scratch


class Step(NamedTuple):
    name: str
    title: str
    command: tuple[str, ...]  # a script and its arguments
    limit_s: float
    variables: tuple[tuple[str, str], ...] = ()


STEPS = [
    Step("verdict", "A verdict on a softmax of 256 MiB, beside a plain `allclose` script", ("verdict.py", "256"), 55),
    Step(
        "gemm",
        "A CUDA GEMM in 216 configs, beside Kernel Tuner, whose time is estimated from 18 of them",
        ("tuning.py", "gemm"),
        70,
        (("EVERY", "12"),),
    ),
    Step(
        "first_call",
        "A Triton matmul's first call, beside Triton's tuner and a kernel with one config",
        ("first_call.py", "matmul 2048^3"),
        130,
    ),
    Step("mutants", "Wrong mutants that pass, beside `allclose`", ("mutants.py",), 170),
    Step("false_wins", "Wins between equal kernels, and then for a true gain", ("false_wins.py", "gpu", "gain"), 105),
]


def run(step):
    """Print what the step's script prints, and return how it ended."""
    print(f"{step.name}: {step.title}", flush=True)
    script, *arguments = step.command
    with scratch() as folder:  # it also takes the temporary files of a script that is stopped
        environment = caches_in(folder) | {"TMPDIR": folder, "PYTHONUNBUFFERED": "1"} | dict(step.variables)
        ended = limited([BENCHMARKS / script, *arguments], step.limit_s, environment, folder)
    errors = ended.errors[-3000:] if ended.status != 0 else ""
    print(indent(ended.printed + errors, "    "), flush=True)
    return ended


def outcome_of(ended):
    if ended.status is None:
        return "stopped at its limit"
    return "failed" if ended.status else "finished"


def run_all(steps):
    """Return whether every step finished. One that does not leaves the others their time."""
    endings = [run(step) for step in steps]
    for step, ended in zip(steps, endings, strict=True):
        print(f"{step.name:12} {ended.seconds:4.0f} s of {step.limit_s:3.0f}  {outcome_of(ended)}")
    print(f"{'all':12} {sum(each.seconds for each in endings):4.0f} s")
    return all(each.status == 0 for each in endings)


def main():
    by_name = {step.name: step for step in STEPS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"default: {', '.join(by_name)}")
    names = parser.parse_args().steps or list(by_name)
    if not by_name.keys() >= set(names):
        parser.error(f"choose among {', '.join(by_name)}.")

    from truetune.devices.cuda.devices import find_gpus

    if not find_gpus():  # some of the scripts would measure the CPU instead
        parser.error("there is no NVIDIA GPU.")
    sys.exit(0 if run_all([by_name[name] for name in names]) else 1)


if __name__ == "__main__":
    main()
