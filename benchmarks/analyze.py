"""How long `truetune analyze` takes on large files, from process start to exit, and how that grows.

python benchmarks/analyze.py
"""

import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from random import Random

from harness.commands import scratch

from truetune.core.config import Config
from truetune.core.record import Baseline, JobInfo
from truetune.core.trial import Round, Status, Trial
from truetune.store import Store

SIZES, HEAT, REPEATS = (25_000, 50_000, 100_000), 16, 3


def configs(count):
    return [Config(ipt=index % 20, tpb=index // 20 % 32 * 32, ns=index // 640) for index in range(count)]


def write_store(path, count, workloads):
    """Write what a tuning does: heats of 16 variants beside the default, with three samples of each."""
    random, labels, points = Random(0), [f"n={each}" for each in range(workloads)], configs(count)
    parameters = {name: sorted({point[name] for point in points}) for name in points[0]}
    info = JobInfo("large", "device", "", parameters, count, points[0], dict.fromkeys(labels, 1.0))
    variants = [f"{index:016x}" for index in range(count)]
    with Store(path) as store, store.tuning("key", info) as job:
        job.set_baseline(Baseline(points[0], variants[0], labels, "none"))
        job.add_trials((index, Trial(points[index], Status.OK, variant=variants[index])) for index in range(count))
        for start in range(0, count, HEAT):
            for label in labels:
                field = [variants[0], *variants[start : start + HEAT]]
                samples = {variant: [random.uniform(1e-5, 2e-5) for _ in range(3)] for variant in field}
                job.add_rounds([Round(label, "0", variants[0], samples)])


def write_cccl(path, count, workloads):
    random = Random(0)
    names = ["base", *(".".join(f"{short}_{value}" for short, value in each.items()) for each in configs(count))]
    with closing(sqlite3.connect(path)) as sql, sql:
        sql.execute("CREATE TABLE subbenches AS SELECT 'large' AS algorithm, 'base' AS bench")
        sql.execute('CREATE TABLE "large.base" (ctk, cccl, gpu, variant, elapsed, center, bw, samples, "N{io}")')
        sql.executemany(
            """INSERT INTO "large.base" VALUES ('13.0', 'v3', 'device', ?, 1, ?, NULL, zeroblob(200), ?)""",
            ((name, random.uniform(1e-5, 2e-5), str(size)) for name in names for size in range(workloads)),
        )


def seconds(*arguments):
    """Return the wall time and the processor time of one run."""
    start, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "truetune", "analyze", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main():
    print(f"seconds of wall (processor) time, the least of {REPEATS} runs")
    cases = [(write_store, count, 1) for count in SIZES] + [
        (write, SIZES[-1], 4) for write in (write_store, write_cccl)
    ]
    for write, count, workloads in cases:
        with scratch() as folder:
            write(path := Path(folder, "results.db"), count, workloads)
            figures = {
                name: "{:.2f} ({:.2f})".format(*min(seconds(path, *flags) for _ in range(REPEATS)))
                for name, flags in (("table", ()), ("--json", ("--json",)))
            }
        print(f"{write.__name__[6:]}, {count:,} trials, {workloads} workloads: {figures}", flush=True)


if __name__ == "__main__":
    main()
