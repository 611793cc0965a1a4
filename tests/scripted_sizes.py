"""A kernel whose times and faults are scripted for every size, for tests of the sizes that were not tuned."""

from collections import namedtuple
from contextlib import nullcontext
from pathlib import Path

from tables import Pretend

from truetune.core.backend import Device, Passed, Runner
from truetune.core.traits import Building, Checking, Cutoff, Sampling, Traits
from truetune.core.trial import Failure, Status

Shape = namedtuple("Shape", "rows cols")  # here, since a worker must be able to import it


class Scripted(Pretend):
    """Config V takes 1 / V ms, and is right where the expression `right` holds. Each check is noted in `diary`."""

    name = "k"
    traits = Traits(
        Building(cached=False),
        checking=Checking(validates=True),
        sampling=Sampling(beside_leader=False, costly=True),
        cutoff=Cutoff(None),
    )

    def __init__(self, right, diary, status=Status.WRONG):
        self.right, self.diary, self.status = right, Path(diary), status

    def space(self):
        raise NotImplementedError

    def devices(self):
        return [Device("script")]

    def open(self, device, case):
        return nullcontext(_Runner(self, case.workload))


class _Runner(Runner):
    def __init__(self, kernel, workload):
        self._kernel, self._workload = kernel, workload

    def check(self, variant, limit_s, adopt=False):
        with self._kernel.diary.open("a") as diary:
            print(variant.config.label, self._workload.label, file=diary)
        if not eval(self._kernel.right, {**variant.config, **self._workload.values}):
            return Failure(self._kernel.status, "y is wrong.")
        return Passed(*self.time([variant] * 2, limit_s))

    def time(self, order, limit_s):
        return [1e-3 / variant.config["V"] for variant in order]
