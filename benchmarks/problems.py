"""Our verdicts on other projects' problems, beside those of their own harnesses. Usage: problems.py FOLDER [NAME ...]

FOLDER/problems.json lists the problems, those that compile longest first. Each has a `name`, and paths from FOLDER:
`old`, `new`, `harness`, and for a definition `workloads`. The harness is run as `python HARNESS OLD NEW [WORKLOADS]`.
It exits with 0 if the solution passes and with 1 if it fails. All run side by side, so the speedups mean nothing.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness.commands import caches_in, limited, scratch


class Outcome(NamedTuple):
    passes: bool | None  # None if there is no verdict
    said: str
    seconds: float


def finished(command, folder, deadline):
    """Return the exit status, the last line and the end of the errors. Past the deadline, the status is None."""
    if time.monotonic() > deadline:
        return None, "", "not started in time"
    folder.mkdir()
    environment = caches_in(folder) | {"TMPDIR": str(folder), "OMP_NUM_THREADS": "2"}
    done = limited(command, deadline - time.monotonic(), environment, folder)
    if done.status is None:
        return None, "", "not finished in time"
    return done.status, done.printed.strip().rpartition("\n")[2], " ".join(done.errors.split())[-600:]


def by_us(files, folder, deadline):
    start, flags = time.monotonic(), ["--workloads", files[2]] if files[2:] else []
    status, line, errors = finished(["-m", "truetune", "compare", *files[:2], *flags, "--json"], folder, deadline)
    if status not in (0, 1) or not line.startswith("{"):
        return Outcome(None, errors, time.monotonic() - start)
    result = json.loads(line)
    default, detail = result["default_checks"], result["trials"][-1]["detail"]
    said = (
        f"{result['verdict']} {detail[:400]}; passes by our own checks: {default['passes']} {default['detail'][:400]}"
    )
    return Outcome(status == 0, said, time.monotonic() - start)


def by_its_harness(harness, files, folder, deadline):
    start = time.monotonic()
    status, line, errors = finished([harness, *files], folder, deadline)
    return Outcome({0: True, 1: False}.get(status), line if status in (0, 1) else errors, time.monotonic() - start)


def files_of(problem, folder, most_workloads, work):
    files = [folder / problem["old"], folder / problem["new"]]
    if "workloads" in problem:
        lines = (folder / problem["workloads"]).read_text().splitlines()
        files.append(work / "workload.jsonl")
        files[-1].write_text("\n".join(lines[:most_workloads]))
    return files


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("names", nargs="*", help="only the problems whose names hold one of these")
    parser.add_argument("--workloads", type=int, default=3, help="of each definition")
    parser.add_argument("--at-once", type=int, default=os.cpu_count())
    parser.add_argument("--limit", type=float, default=85, help="in seconds, for all")
    given = parser.parse_args()
    problems = json.loads((given.folder / "problems.json").read_text())
    problems = [each for each in problems if not given.names or any(name in each["name"] for name in given.names)]
    deadline, running, agreed = time.monotonic() + given.limit, {}, 0
    with scratch() as root, ThreadPoolExecutor(given.at_once) as pool:
        for index, problem in enumerate(problems):
            (work := Path(root, str(index))).mkdir()
            files, harness = files_of(problem, given.folder, given.workloads, work), given.folder / problem["harness"]
            ours = pool.submit(by_us, files, work / "ours", deadline)
            running[problem["name"]] = ours, pool.submit(by_its_harness, harness, files, work / "theirs", deadline)
        for name, pair in running.items():
            ours, theirs = (each.result() for each in pair)
            if None in (ours.passes, theirs.passes):
                print(f"{name}: NO VERDICT")
            elif ours.passes == theirs.passes:
                agreed += 1
                print(f"{name}: agree")
            else:
                print(f"{name}: DIFFER")
            for whose, outcome in (("ours", ours), ("theirs", theirs)):
                print(f"  {whose} ({outcome.seconds:.0f} s): {outcome.said}", flush=True)
    print(f"{agreed} of {len(problems)} verdicts agree")


if __name__ == "__main__":
    main()
