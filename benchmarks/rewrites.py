"""Does `tt.compare` pass right fused kernels, and refuse their mutants? See `rewrites.py --help`.

Several verdicts share the GPU, so their times mean nothing. A mutant counts only if it is far worse than the right
kernel against float64. `allclose` sees the forward alone, with KernelBench's limits.
"""

import argparse
import json
import os
import select
import subprocess
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from harness.commands import end_group
from harness.float64 import InFloat64, error, widened
from jobs.rewrites import PAIRS

import truetune as tt

FAR_WORSE, NEGLIGIBLE = 4, 1e-5  # a mutant's error must be this many times the right kernel's, and above this


def results_of(function, given):
    """Return a call's outputs and gradients by name."""
    outputs = function(**given)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    found = {f"output{index}": each.detach() for index, each in enumerate(outputs)}
    if leaves := {name: each for name, each in given.items() if each.requires_grad}:
        (output,) = outputs
        torch.manual_seed(1)
        cotangent = torch.randn(output.shape, device=output.device).bfloat16().to(output.dtype)  # exact in every type
        grads = torch.autograd.grad(output, list(leaves.values()), cotangent)
        found |= {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return found


def measured(pair, mutant, given):
    """Return the errors against float64, whether `allclose` passes, and whether a mutant is really wrong."""
    with InFloat64():
        exact = results_of(pair.old, {name: widened(each) for name, each in given.items()})
    sides = {"old": pair.old, "right": pair.rewrite()} | ({"mutant": pair.rewrite(mutant)} if mutant else {})
    results = {side: results_of(function, given) for side, function in sides.items()}
    errors = {name: {side: error(results[side][name], exact[name]) for side in sides} for name in exact}
    judged, limit = "mutant" if mutant else "right", 1e-4 if pair.dtype == torch.float32 else 1e-2
    outputs = [name for name in exact if name.startswith("output")]
    return {
        "errors": [f"{name}: " + "; ".join(f"{side} {each[side]}" for side in sides) for name, each in errors.items()],
        "rms": {side: max(each[side].rms for each in errors.values()) for side in sides},
        "allclose": all(torch.allclose(results["old"][name], results[judged][name], limit, limit) for name in outputs),
        "is_wrong": any(
            its > max(FAR_WORSE * right, NEGLIGIBLE)
            for each in errors.values()
            for its, right in zip(each[judged], each["right"], strict=True)
        ),
    }


def judge(task, options):
    """Judge `pair` or `pair/mutant`."""
    name, _, mutant = task.partition("/")
    pair = PAIRS[name]
    arguments = pair.arguments("cpu" if options.small else "cuda", options.small)
    found = measured(pair, mutant, arguments(0))
    torch.cuda.empty_cache()
    if mutant and not found["is_wrong"]:
        return found | {"outcome": "harmless"}
    if options.errors_only:
        return found | {"outcome": "measured"}
    try:
        result = tt.compare(pair.old, pair.rewrite(mutant), arguments=arguments)
    except (tt.InputError, tt.TuningError) as failure:
        return found | {"outcome": "error", "detail": str(failure)}
    if result.verdict == "wrong":
        return found | {"outcome": "refused", "detail": f"({result.trials[-1].status}) {result.trials[-1].detail}"}
    if result.verified == "none":
        return found | {"outcome": "unverified", "detail": " ".join(result.warnings)}
    return found | {"outcome": "passed"}


def serve(options):
    """Answer each task on standard input with a line of JSON. Stop after an error, which may have broken CUDA."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            print(json.dumps(judge(line.strip(), options)), file=answers, flush=True)
        except Exception:
            found = {"outcome": "error", "detail": traceback.format_exc()[-1500:], "has_stopped": True}
            print(json.dumps(found), file=answers, flush=True)
            return


class Server:
    """A process that judges tasks in turn, so that truetune's workers start warm. It is replaced if it fails."""

    def __init__(self, options):
        self._environment = os.environ | ({"TRITON_INTERPRET": "1"} if options.small else {})
        self._process = None

    def ask(self, task, limit_s):
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, *sys.argv, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=self._environment,
            start_new_session=True,
        )
        with suppress(BrokenPipeError):
            process.stdin.write(f"{task}\n".encode())
        if not select.select([process.stdout], [], [], limit_s)[0]:
            found = {"outcome": "timeout", "has_stopped": True}
        elif line := process.stdout.readline():
            found = json.loads(line)
        else:
            found = {"outcome": "error", "detail": "the process died.", "has_stopped": True}
        if found.get("has_stopped"):
            self.stop()
        return found

    def stop(self):
        if self._process:
            end_group(self._process)
            self._process = None


def describe(task, found, seconds):
    """Return one line, and under it the evidence if the outcome is not the right one."""
    line = f"{task:40} {found['outcome']:10} {seconds:3.0f} s"
    if "rms" in found:
        line += f"  allclose {'passes' if found['allclose'] else 'fails '}  rms "
        line += " ".join(f"{side} {each:.1e}" for side, each in found["rms"].items())
    detail = found.get("detail", "")
    if found["outcome"] in ("measured", "refused" if "/" in task else "passed"):
        return f"{line}  {' '.join(detail.split())[:60]}"
    return "\n    ".join(filter(None, [line, detail, *found.get("errors", [])]))


def print_counts(tasks, results):
    for title, is_mutant in (("right kernels", False), ("mutants", True)):
        own = {task: results.get(task, {"outcome": "not run"}) for task in tasks if ("/" in task) == is_mutant}
        counted = [each for each in own.values() if "allclose" in each and each["outcome"] != "harmless"]
        print(f"{len(own)} {title}: {dict(Counter(each['outcome'] for each in own.values()))}; ", end="")
        print(f"allclose passes {sum(each['allclose'] for each in counted)} of {len(counted)}")
        expected = "measured", "not run", "refused" if is_mutant else "passed"
        if others := [f"{task} ({each['outcome']})" for task, each in own.items() if each["outcome"] not in expected]:
            print(f"    {', '.join(others)}")


def main(options):
    tasks = [] if options.kind == "mutants" else list(PAIRS)
    if options.kind != "right":
        tasks += [f"{pair.name}/{mutant}" for pair in PAIRS.values() for mutant in pair.mutants]
    tasks = [task for task in tasks if any(part in task for part in options.only)]
    waiting, results, end = iter(tasks), {}, time.monotonic() + options.total

    def work():
        server = Server(options)
        try:
            while (start := time.monotonic()) < end and (task := next(waiting, None)):
                results[task] = server.ask(task, min(options.limit, end - start))
                print(describe(task, results[task], time.monotonic() - start) + "\n", end="", flush=True)
        finally:
            server.stop()

    with ThreadPoolExecutor(options.processes) as pool:
        for each in [pool.submit(work) for _ in range(options.processes)]:
            each.result()
    print_counts(tasks, results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="parts of names, as in rms_norm or /tail"
    )
    parser.add_argument("--kind", choices=["right", "mutants"], help="run only these")
    parser.add_argument("--processes", type=int, default=8, help="verdicts at a time")
    parser.add_argument("--limit", type=float, default=90, help="seconds for one verdict")
    parser.add_argument("--total", type=float, default=3600, help="seconds for all, after which the counts are printed")
    parser.add_argument("--small", action="store_true", help="tiny float32 inputs on Triton's interpreter, with no GPU")
    parser.add_argument("--errors-only", action="store_true", help="measure against float64, and ask for no verdict")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if not (chosen.small or chosen.serve or torch.cuda.is_available()):
        parser.error("there is no GPU. Add --small to run without one.")
    (serve if chosen.serve else main)(chosen)
