"""A kernel whose times come from a table, for tests of what the loop does with several workloads."""

from contextlib import nullcontext

import truetune as tt
from truetune.core.backend import Artifact, Backend, Device, Passed, Runner
from truetune.core.traits import Building, Checking, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status


class Pretend(Backend):
    """A kernel that is its own backend, and builds every config at once."""

    kind = "pretend"

    def backend(self, job, cases):
        return self

    def fingerprint(self):
        return ""

    def build(self, config, workload, device):
        return Artifact(config.key)


class Tabled(Pretend):
    """`seconds[V][n]` is the time of config V on workload n, or None if it crashes there. V=0 is the default."""

    name = "tabled"

    def __init__(self, seconds, steady=False, jitter=lambda: 1):
        self._seconds, self._jitter, self.ran = seconds, jitter, set()
        self.traits = Traits(
            Building(cached=False, instant=True),
            Hosting(in_process=True),
            Checking(verifies=False),
            Sampling(batch=2, beside_leader=not steady, costly=steady),
            Cutoff(None),
        )

    def job(self, **options):
        options.setdefault("workloads", {"n{io}": range(len(self._seconds[0]))})
        return tt.Job(self, self.space(), **options)

    def space(self):
        return tt.Space({"V": range(len(self._seconds))}, default={"V": 0})

    def devices(self):
        return [Device("table")]

    def open(self, device, case):
        return nullcontext(_Column(self, int(*case.workload.values.values())))

    def run(self, variant, column):
        self.ran.add((variant.config["V"], column))
        seconds = self._seconds[variant.config["V"]][column]
        return seconds and seconds * self._jitter()


class _Column(Runner):
    def __init__(self, table, column):
        self._table, self._column = table, column

    def check(self, variant, limit_s, adopt=False):
        seconds = self._table.run(variant, self._column)
        return Passed(seconds, seconds) if seconds else Failure(Status.CRASHED, "it crashed.")

    def time(self, order, limit_s):
        return [self._table.run(variant, self._column) for variant in order]
