"""When candidates get deadline twins. The twins themselves are tested with the CUDA backend."""

import time
from contextlib import nullcontext

import pytest
from tables import Pretend

import truetune as tt
from truetune.core.backend import Artifact, Device, Passed, Runner, StopsItself
from truetune.core.traits import Building, Checking, Cutoff, Traits
from truetune.core.trial import Failure, Status
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.workers.inline import InlineWorker
from truetune.workers.local import LocalCluster

_LIMIT_S = 0.01


class Stoppable(Pretend, StopsItself):
    """The `slow` configs overrun. Without a twin, they are stopped long after their limit."""

    name = "stoppable"
    traits = Traits(Building(cached=False), checking=Checking(verifies=False), cutoff=Cutoff(None))

    def __init__(self, slow):
        self.slow, self.twinned, self.killed = slow, [], []

    def space(self):
        raise NotImplementedError

    def devices(self):
        return [Device("script")]

    def twin(self, runnable, device):
        self.twinned.append(runnable.config["V"])
        return Artifact("twin")

    def open(self, device, case):
        return nullcontext(_Runner(self))


class _Runner(Runner):
    def __init__(self, kernel):
        self._kernel = kernel

    def check(self, runnable, limit_s, adopt=False):
        if runnable.config["V"] not in self._kernel.slow:
            return Passed(1e-3)
        if not runnable.twin:
            self._kernel.killed.append(runnable.config["V"])
            time.sleep(50 * _LIMIT_S)
        return Failure(Status.TIMEOUT, "")

    def time(self, order, limit_s):
        return [1e-3] * len(order)


class _InThisProcess(LocalCluster):
    def builders(self, backend, state, device, count):
        return InlineWorker(state)

    def measurer(self, backend, state, device):
        return InlineWorker(state)


@pytest.mark.parametrize("slow", [(), (1, 2, 3, 4)], ids=["none is slow", "four are slow"])
def test_twins_are_built_only_once_a_slow_config_has_cost_a_kill(slow):
    kernel = Stoppable(slow)
    job = tt.Job(kernel, tt.Space({"V": range(6)}, default={"V": 0}))

    with open_session(cluster=_InThisProcess()) as session:
        (result,) = session.tune(job, Options(strategy="exhaustive", trial_timeout=_LIMIT_S))

    assert {trial.config["V"] for trial in result.trials if trial.status is Status.TIMEOUT} == set(slow)
    assert len(kernel.killed) == (1 if slow else 0)
    assert set(slow) <= set(kernel.twinned) and bool(kernel.twinned) == bool(slow)
    assert len(kernel.twinned) == len(set(kernel.twinned))
