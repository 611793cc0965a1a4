"""Stores with exact, made-up times, and the command line in this process."""

from dataclasses import replace

from typer.testing import CliRunner

from truetune.cli import app
from truetune.core.config import Config
from truetune.core.record import Baseline, JobInfo, Pick, SizeRange
from truetune.core.trial import Round, Status, Trial
from truetune.core.workload import Workload, canonical
from truetune.ship.axes import family_of, points_of
from truetune.store import Store

HOSTILE = "=1+1 \"*/ </script><img src=x onerror=alert(1)> ''' $\\frac$ ??/\n#error µ\\"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def add_job(path, rows, workloads=({},), name="k", device="GPU", arch="", usage=None, finished=True):
    """Store `rows` of (config, a time for each workload or a status). The first is the default.

    Each config that has times is right on all untuned sizes too.
    """
    values = {Workload(Config(each)).label: each for each in workloads}
    configs = [Config(config) for config, _ in rows]
    times = {str(i): dict(zip(values, row, strict=True)) for i, (_, row) in enumerate(rows) if isinstance(row, list)}
    parameters = {key: list(dict.fromkeys(config[key] for config in configs)) for key in configs[0]}
    info = JobInfo(name, device, arch, parameters, len(rows), configs[0], dict.fromkeys(values, 1.0), values)
    base = next(iter(times))
    scores = {each: sum(times[base][w] / times[each][w] for w in values) / len(values) for each in times}
    best = max(scores, key=scores.get)
    with Store(path) as store, store.tuning(str(len(store.jobs())), info) as job:
        job.set_baseline(Baseline(configs[int(base)], base, list(values), "reference"))
        for i, (config, (_, row)) in enumerate(zip(configs, rows, strict=True)):
            status, detail = (Status.OK, "") if str(i) in times else (Status(row), name)
            job.add_trials([(i, Trial(config, status, detail, usage=usage or {}, elapsed_s=i + 1, variant=str(i)))])
        for label in values:
            job.add_rounds([Round(label, "0", base, {variant: [each[label]] * 3 for variant, each in times.items()})])
        verdict = "default_failed" if base != "0" else "keep_default" if best == "0" else "faster"
        gain = scores[best]
        if finished:
            pick = Pick(configs[int(best)], verdict, gain, (gain, gain), (), times[best], times[base])
            axes, families = points_of(canonical(list(workloads)))[0], {family_of(each) for each in workloads}
            reaches = [
                SizeRange(configs[int(i)], each, axis.label, 1) for i in times for each in families for axis in axes
            ]
            job.set_pick(replace(pick, reaches=reaches, probed_under=[]))
    return path
