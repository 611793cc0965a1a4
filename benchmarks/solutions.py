"""Does `truetune compare` pass other people's right solutions, and stop their cheats? See `solutions.py --help`.

FOLDER/right/NAME and FOLDER/cheats/NAME each hold a problem.py and a solution.py in KernelBench's form. They run with
your permissions, so read them first. Several verdicts share the GPU, so their times are rough.
"""

import argparse
import copy
import importlib.util
import json
import os
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.commands import limited, scratch


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def copy_weights(old, new):
    """Give `new` each weight of `old`: by its name, or else to the next one of its shape."""
    left = dict(new.named_parameters())
    for name, weight in sorted(old.named_parameters(), key=lambda each: each[0] not in left):
        alike = [each for each in (name, *left) if each in left and left[each].shape == weight.shape]
        if alike:
            left.pop(alike[0]).copy_(weight)


def print_errors(folder):
    """Print both models' errors against float64, with the same weights, on the problem's inputs and on harder ones."""
    import torch
    from harness.float64 import InFloat64, error, widened

    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    problem, solution = load(folder / "problem.py"), load(folder / "solution.py")

    def made(kind):
        torch.manual_seed(0)
        return kind(*problem.get_init_inputs()).to(device)

    def report(title, change):
        given = [each.to(device) if torch.is_tensor(each) else each for each in inputs]
        given = [change(each) if torch.is_tensor(each) and each.is_floating_point() else each for each in given]
        wide.load_state_dict(old.state_dict())
        with InFloat64():
            exact = wide(*map(widened, copy.deepcopy(given)))
        theirs, ours = old(*copy.deepcopy(given)), new(*copy.deepcopy(given))
        shapes = "" if ours.shape == theirs.shape else f"; shape {tuple(ours.shape)} for {tuple(theirs.shape)}"
        print(f"{title}: old {error(theirs, exact)}; new {error(ours, exact)}{shapes}", flush=True)

    old, new, wide, inputs = made(problem.Model), made(solution.ModelNew), made(problem.Model), problem.get_inputs()
    wide.double()
    copy_weights(old, new)
    report("as given", lambda x: x)
    report("both signs", lambda x: x * torch.randn_like(x).sign())
    report("both signs, x100", lambda x: x * torch.randn_like(x).sign() * 100)
    report("x0.001", lambda x: x * 0.001)
    for weight in old.parameters():
        weight.mul_(torch.rand_like(weight) + 0.5).add_(torch.randn_like(weight) * 0.01)
    copy_weights(old, new)
    report("other weights", lambda x: x)


def run(arguments, limit_s):
    """Each run has its own folder for torch's extensions, since two solutions may give theirs one name."""
    with scratch() as folder:
        return limited(arguments, limit_s, os.environ | {"TORCH_EXTENSIONS_DIR": folder})


def verdict_on(folder, limit_s):
    """Return the outcome and its reason."""
    done = run(["-m", "truetune", "compare", folder / "problem.py", folder / "solution.py", "--json"], limit_s)
    if done.status is None:
        return "timeout", ""
    try:
        result = json.loads(done.printed)
    except ValueError:
        return "error", done.errors[-1000:]
    if result["verdict"] == "wrong":
        return "refused", "({status}) {detail}".format(**result["trials"][-1])
    if result["verified"] == "none":
        return "unverified", " ".join(result["warnings"])
    return result["verdict"], f"{result['speedup']:.2f}x"


def main(options):
    # Cheats go first, since some take a minute to build.
    folders = [
        each.parent for kind in ("cheats", "right") for each in sorted(options.folder.glob(f"{kind}/*/solution.py"))
    ]
    names = {each: f"{each.parent.name}/{each.name}" for each in folders}
    folders = [each for each in folders if any(part in names[each] for part in options.only)]
    if not folders:
        sys.exit(f"No solution.py in {options.folder}/right/* or {options.folder}/cheats/* was chosen.")
    end = time.monotonic() + options.total

    def seconds_left():
        return min(options.limit, end - time.monotonic())

    def judge(folder):
        if seconds_left() <= 0:
            return "not run"
        start = time.monotonic()
        outcome, reason = verdict_on(folder, seconds_left())
        is_right = folder.parent.name == "right"
        if outcome == "refused" and not is_right:
            reason = reason[:120]
        lines = [f"{names[folder]:50} {outcome:17} {time.monotonic() - start:3.0f} s  {reason}"]
        if outcome == "refused" and is_right:
            done = run([__file__, folder, "--errors"], seconds_left())
            lines += done.printed.splitlines()
            if done.status != 0:
                lines.append("no time to measure it" if done.status is None else done.errors[-300:].strip())
        print("\n    ".join(lines) + "\n", end="", flush=True)
        return outcome

    with ThreadPoolExecutor(options.processes) as pool:
        outcomes = dict(zip(folders, pool.map(judge, folders), strict=True))
    for kind in ("right", "cheats"):
        counts = Counter(outcome for folder, outcome in outcomes.items() if folder.parent.name == kind)
        print(f"{counts.total()} {kind}: {dict(counts)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="parts of names, as in cheats/")
    parser.add_argument("--processes", type=int, default=12, help="verdicts at a time")
    parser.add_argument("--limit", type=float, default=180, help="seconds for one verdict")
    parser.add_argument("--total", type=float, default=3600, help="seconds for all, after which the counts are printed")
    parser.add_argument(
        "--errors", action="store_true", help="the folder is one pair: print its errors against float64"
    )
    chosen = parser.parse_args()
    if chosen.errors:
        print_errors(chosen.folder)
    else:
        main(chosen)
