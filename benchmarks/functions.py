"""`tt.Function` and `tt.compare` on a GPU. Usage: functions.py [matmul] [split_k] [helion] [equal] [gain]"""

import os
import random
import runpy
import time
from collections import Counter
from statistics import median

from false_wins import InThisProcess
from harness import EXAMPLES, HERE, ours, run_works, scratch, timed

import truetune as tt

SAMPLE = 12  # configs that the serial loop really runs


def cold(job):
    with scratch() as folder:
        result = ours(job, folder, "--strategy", "exhaustive")
    counts = dict(Counter(trial["status"] for trial in result["trials"]))
    (seconds,) = result["times"].values()
    stages = {name: round(each, 1) for name, each in result["seconds"].items()}
    print(f"{job.name}: {result['wall']:.1f} s {stages}; {counts}; {result['best']} takes {seconds * 1e6:.1f} us")
    return result


def matmul():
    runs = []
    for kind in ("kernel", "function"):
        os.environ["MATMUL_AS"] = kind
        runs.append(cold(HERE / "jobs/triton_matmul.py"))
    kernel, function = runs
    times = {str(trial["config"]): sum(trial["times"].values()) for trial in kernel["trials"]}
    print(f"wall time ratio {function['wall'] / kernel['wall']:.2f} (target 1.3 at most); ", end="")
    print(
        f"its pick takes {times[str(function['best'])] / times[str(kernel['best'])]:.3f} of the other's (target 1.02)"
    )


def split_k():
    import torch
    from triton.testing import do_bench

    from truetune.integrations.audit.profiler import device_activity

    path = EXAMPLES / "functions/split_k.py"
    result, example = cold(path), runpy.run_path(str(path))
    given, flush = example["arguments"](0), torch.empty(128 << 20, dtype=torch.uint8, device="cuda")

    def call_of(config):
        if config.get("implementation") == "cublas":
            return lambda: given["a"] @ given["b"]
        values = {name: value for name, value in config.items() if name != "implementation"}
        parts = example["workspace"](**given, SPLITS=config["SPLITS"])
        return lambda: example["split_k"](**given, **parts, **values)

    def profiled(config):
        (call := call_of(config))()
        work = lambda: [(flush.zero_(), call()) for _ in range(20)]  # noqa: E731
        return sum(seconds for name, seconds in device_activity(flush.device, work) if "Fill" not in name) / 20

    with scratch() as folder:
        os.environ["TRITON_CACHE_DIR"], spent = folder, []
        for config in random.Random(0).sample(list(example["space"]), 1 + SAMPLE):
            start = time.perf_counter()
            do_bench(call_of(config))
            spent.append(time.perf_counter() - start)
        serial = spent[0] + example["space"].size * sum(spent[1:]) / SAMPLE
        print(f"a serial loop: {serial:.0f} s, from {SAMPLE} configs; ratio {serial / result['wall']:.1f} (target 8)")
        leaders = sorted((each for each in result["trials"] if each["score"]), key=lambda each: -each["score"])[:10]
        best = min(profiled(each["config"]) for each in leaders)
        print(f"by the profiler, the pick takes {profiled(result['best']) / best:.3f} of the best of our ten leaders")


def helion():
    mine = cold(EXAMPLES / "functions/with_helion.py")
    with scratch() as folder:
        theirs = timed([HERE / "jobs/helion_quick.py", repr(mine["best"])], folder)
    print(f"Helion's quick search: {theirs['wall']:.1f} s, {theirs['wall'] / mine['wall']:.1f} times ours (target 5)")
    print(f"by do_bench, its kernel takes {theirs['its_us']:.1f} us and ours {theirs['our_us']:.1f}")


def verdicts(old_cycles, new_cycles, runs):
    """Compare two ops that spin for so many cycles. They run in this process, to spare its start."""
    import torch

    from truetune.engine.session import session

    def spinning(cycles):
        return lambda x: (torch.cuda._sleep(cycles), x + 1)[1]

    session.LocalCluster = InThisProcess
    arguments = {"x": torch.randn(4096, device="cuda")}
    results = [tt.compare(spinning(old_cycles), spinning(new_cycles), arguments=arguments) for _ in range(runs)]
    micros, gain = median(each.default_times[""] for each in results) * 1e6, median(each.speedup for each in results)
    print(f"{micros:.1f} us, median speedup {gain:.4f}: {dict(Counter(each.verdict for each in results))}")


def equal():
    verdicts(90_000, 90_000, 200)


def gain():
    verdicts(90_000, 87_200, 40)


if __name__ == "__main__":
    run_works([matmul, split_k, helion, equal, gain])
