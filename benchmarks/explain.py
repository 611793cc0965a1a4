"""`explain` beside Nsight Compute on six kernels, and what it costs. Usage: explain.py

Nsight's bytes are those that go to and from the device's memory. It runs with `--clock-control none`.
"""

import csv
import io
import shutil
import subprocess
import sys
from functools import partial

import torch
import triton
from jobs.triton_cases import CASES

import truetune as tt

METRICS = {
    "launch__registers_per_thread": "registers",
    "sm__maximum_warps_per_active_cycle_pct": "occupancy",
    "dram__bytes_read.sum": "read",
    "dram__bytes_write.sum": "written",
}


def of_triton(name, **sizes):
    def make():
        case = CASES[name](**sizes)
        kernel, options, grid = triton.jit(case.function), case.configs[-2].all_kwargs(), case.grid
        arrays = [each for each in case.arguments[1:] if torch.is_tensor(each)]
        scalars = case.arguments[1 + len(arrays) :]

        def op(out, arrays):
            kernel[grid](out, *arrays, *scalars, **options)

        return op, {"out": tt.Out(case.arguments[0]), "arrays": arrays}

    return make


def of_torch(op, **shapes):
    return lambda: (op, {name: torch.randn(shape, device="cuda").bfloat16() for name, shape in shapes.items()})


WORKS = {
    "Triton SiLU": of_triton("SiLU", n=1 << 28),
    "Triton layer norm": of_triton("layer norm", m=1 << 16),
    "torch softmax": of_torch(lambda x: x.softmax(-1), x=(1 << 18, 1024)),
    "torch sum": of_torch(lambda x: x.sum(-1), x=(1 << 16, 4096)),
    "cuBLAS, 16 rows": of_torch(lambda a, b: a @ b, a=(16, 8192), b=(8192, 28672)),
    "cuBLAS, square": of_torch(lambda a, b: a @ b, a=(4096, 4096), b=(4096, 4096)),
}


def arguments_of(make):
    return make()[1]


def for_nsight():
    for make in WORKS.values():
        op, arguments = make()
        arguments = {name: each.array if isinstance(each, tt.Out) else each for name, each in arguments.items()}
        torch.cuda.profiler.start()
        op(**arguments)
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()


def by_nsight():
    """Return the figures of each kernel that the works launch, in order."""
    if not shutil.which("ncu"):
        return []
    flags = ["--clock-control", "none", "--profile-from-start", "off", "--csv", "--print-units", "base"]
    command = ["ncu", *flags, "--metrics", ",".join(METRICS), sys.executable, __file__, "--for-nsight"]
    printed = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = {}
    for row in csv.DictReader(io.StringIO(printed[printed.find('"ID"') :])):
        if row.get("Metric Name") in METRICS:
            figures = found.setdefault(row["ID"], {"name": row["Kernel Name"]})
            figures[METRICS[row["Metric Name"]]] = float(row["Metric Value"].replace(",", ""))
    return list(found.values())


def main():
    seen = by_nsight()
    if not seen:
        print("Nsight Compute does not run here.")
    for name, make in WORKS.items():
        job = tt.Job(tt.Function(make()[0]), arguments=partial(arguments_of, make))
        result = tt.tune(job, explain=True)
        kernel, roofline = max(result.kernels["pick"], key=lambda each: each["time"]), result.roofline[""]
        print(
            f"{name}: {kernel['name']}, {(roofline['bytes'] or 0) / 1e6:.0f} MB, {kernel['registers']} registers, "
            f"{kernel['occupancy']:.1%}, spills {kernel['spills']}; explaining took {result.seconds['explain']:.2f} s. "
            + " ".join(result.explanation[""]),
            flush=True,
        )
        if theirs := next((each for each in seen if kernel["name"] in each["name"]), None):
            seen.remove(theirs)
            moved = (theirs["read"] + theirs["written"]) / 1e6
            print(f"  Nsight: {moved:.0f} MB, {theirs['registers']:.0f} registers, {theirs['occupancy']:.1f}%")


if __name__ == "__main__":
    if "--for-nsight" in sys.argv:
        for_nsight()
    else:
        main()
