"""Wrong kernels must be refused. Usage: mutants.py [KERNEL ...]

A mutant counts as wrong if it faults or hangs, or if its worst error against a float64 oracle is over 16 times that of
the right kernel. Each kernel is examined in a process of its own.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness.commands import scratch
from harness.launches import compiled, prepared
from jobs.mutations import KERNELS, mutant_job

import truetune as tt
from truetune.core.backend import Runnable
from truetune.verify.values import as_array
from truetune.workers.local import usable_cores

WORSE = 16
BUILDERS = 3  # for each kernel
GIVES_OUTPUT = "ok", "wrong", "unstable", "unwritten", "out_of_bounds", "modified_input"


def tuned(job):
    result = tt.tune(job, strategy="exhaustive", trial_timeout=2, jobs=BUILDERS)
    return {trial.config["MUTANT"]: str(trial.status) for trial in result.trials}, result.best["MUTANT"]


def outputs(job, mutants):
    """Yield what each mutant writes, with no check in between."""
    problem, (workload,) = prepared(job), job.workloads
    backend, device = problem.backend, problem.devices[0]
    builds = compiled(problem, [job.space.default | {"MUTANT": each} for each in mutants], jobs=1)
    runnables = [Runnable(config, built, backend.launch(config, workload)) for config, built in builds.items()]
    with backend.open(device, problem.cases.made_here(workload.label)) as runner:
        (output,) = runner.checker.outputs
        for runnable in runnables:
            runner.checker.repair()
            runner.time([runnable], 5)
            yield as_array(output.memory.download(output.data), output.layout)


def examined_apart(name):
    return json.loads(subprocess.check_output([sys.executable, __file__, name]).splitlines()[-1])


def examine(name, folder):
    job, right = mutant_job(name, folder)
    statuses, pick = tuned(job)
    assert statuses[0] == "ok", f"{name}: the right kernel is {statuses[0]}"
    ran = [each for each, status in statuses.items() if status in GIVES_OUTPUT]
    found = dict(zip(ran, outputs(job, ran), strict=True))
    errors = {
        each: float(np.nan_to_num(np.abs(values.astype(float) - right), nan=np.inf).max())
        for each, values in found.items()
    }
    wrong = [each for each in ran if errors[each] > WORSE * errors[0]]
    faults = [each for each, status in statuses.items() if status in ("crashed", "timeout")]
    return {
        "wrong": len(wrong) + len(faults),
        "picked": int(pick in wrong),
        "passed": sum(statuses[each] == "ok" for each in wrong),
        "passed allclose": sum(bool(np.allclose(found[each].astype(float), right, 1e-2, 1e-2)) for each in wrong),
        "right but called wrong": sum(statuses[each] == "wrong" and errors[each] <= errors[0] for each in ran),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help="default: %(default)s")
    names = parser.parse_args().kernels
    if len(names) == 1:
        with scratch() as folder:
            print(json.dumps(examine(names[0], folder)))
        return
    total = Counter()
    with ThreadPoolExecutor(max(1, usable_cores() // BUILDERS)) as threads:
        for name, counts in zip(names, threads.map(examined_apart, names), strict=True):
            print(f"{name}: {counts}", flush=True)
            total.update(counts)
    print(f"all: {dict(total)}")


if __name__ == "__main__":
    main()
