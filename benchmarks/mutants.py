"""Wrong kernels must be refused. Usage: mutants.py [--older SOURCE_FOLDER] [KERNEL ...]

A mutant counts as wrong if it faults or hangs, or if its worst error against a float64 oracle is over 16 times that of
the right kernel. `--older` names the `src` folder of another release, whose checker is then tried on the same mutants.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
from mutations import KERNELS, mutant_job

import truetune as tt

WORSE = 16
GIVES_OUTPUT = "ok", "wrong", "unstable", "unwritten", "out_of_bounds", "modified_input"


def tuned(job):
    result = tt.tune(job, strategy="exhaustive", trial_timeout=2, jobs=3)
    return {trial.config["MUTANT"]: str(trial.status) for trial in result.trials}, result.best["MUTANT"]


def outputs(job, mutants):
    """Yield what each mutant writes, with no check in between."""
    from harness import compiled

    from truetune.core.backend import Runnable
    from truetune.engine.session.options import Options
    from truetune.engine.session.prepare import prepare
    from truetune.verify.values import as_array
    from truetune.workers.local import LocalCluster

    (problem,), (workload,) = prepare(job, Options(), LocalCluster()), job.workloads
    backend, device = problem.backend, problem.devices[0]
    builds = compiled(problem, [job.space.default | {"MUTANT": each} for each in mutants], jobs=1)
    runnables = [Runnable(config, built, backend.launch(config, workload)) for config, built in builds.items()]
    with backend.open(device, problem.cases.made_here(workload.label)) as runner:
        (output,) = runner.checker.outputs
        for runnable in runnables:
            runner.checker.repair()
            runner.time([runnable], 5)
            yield as_array(output.memory.download(output.data), output.layout)


def in_a_process(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, __file__, *arguments], env=os.environ | environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def examine(name, folder, older):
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
    counts = {
        "wrong": len(wrong) + len(faults),
        "picked": int(pick in wrong),
        "passed": sum(statuses[each] == "ok" for each in wrong),
        "passed allclose": sum(bool(np.allclose(found[each].astype(float), right, 1e-2, 1e-2)) for each in wrong),
        "right but called wrong": sum(statuses[each] == "wrong" and errors[each] <= errors[0] for each in ran),
    }
    if older:
        theirs = in_a_process("--only", json.dumps([0, *wrong]), name, PYTHONPATH=older)
        counts["passed older"] = sum(theirs[str(each)] == "ok" for each in wrong)
    return counts


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--older", default="")
    parser.add_argument("--only", type=json.loads, help="print the statuses of these mutants")
    parser.add_argument("kernels", nargs="*", default=list(KERNELS))
    given = parser.parse_args()
    if len(given.kernels) == 1:
        with TemporaryDirectory() as folder:
            (name,) = given.kernels
            print(
                json.dumps(
                    tuned(mutant_job(name, folder, given.only)[0])[0]
                    if given.only
                    else examine(name, folder, given.older)
                )
            )
        return
    total = Counter()
    with ThreadPoolExecutor(max(1, os.cpu_count() // 3)) as threads:
        for name, counts in zip(
            given.kernels,
            threads.map(lambda name: in_a_process("--older", given.older, name), given.kernels),
            strict=True,
        ):
            print(f"{name}: {counts}", flush=True)
            total.update(counts)
    print(f"all: {dict(total)}")


if __name__ == "__main__":
    main()
