"""One job on several devices, some slower, of another model, or lost on the way."""

import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import pytest
from tables import Pretend

import truetune as tt
from truetune.core.backend import Artifact, Device, Passed, Runner
from truetune.core.traits import Building, Checking, Hosting, Sampling, Traits
from truetune.core.trial import Failure, Status
from truetune.core.worker import WorkerGone
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.store import Store
from truetune.workers.inline import ThreadWorker
from truetune.workers.local import LocalCluster

SIZES = [40, *range(10, 30)]  # the default first; neighbours differ by 4 to 10%


class Machine(Pretend):
    """A config takes N microseconds times its device's pace; on model B, 400 / N."""

    name = "machine"

    def __init__(self, paces, models="", lost=lambda device, size: (), steady=False, exclusive=False):
        self.paces, self.models, self.lost = paces, models or "A" * len(paces), lost
        self.traits = Traits(
            Building(cached=False, disturbs_timing=exclusive),
            Hosting(in_process=True),
            Checking(verifies=False),
            Sampling(batch=3, beside_leader=not steady, costly=steady),
        )
        self.checked, self.gone = defaultdict(list), set()

    def space(self):
        return tt.Space({"N": SIZES}, default={"N": SIZES[0]})

    def devices(self):
        return [Device(model, index=index) for index, model in enumerate(self.models)]

    def build(self, config, workload, device):
        return Failure(Status.BUILD_FAILED, "no.") if config["N"] == 29 else Artifact(config.key)

    def open(self, device, case):
        return nullcontext(Bench(self, device))


class Bench(Runner):
    def __init__(self, machine, device):
        self.machine, self.device = machine, device

    def seconds(self, variant):
        if self.device.index in self.machine.gone:
            raise WorkerGone("its machine is off.")
        size = variant.config["N"]
        return 1e-6 * self.machine.paces[self.device.index] * (size if self.device.name == "A" else 400 / size)

    def check(self, variant, limit_s, adopt=False):
        time.sleep(0.002)
        if self.device.index not in self.machine.gone:
            self.machine.checked[self.device.index].append(variant.config["N"])
            self.machine.gone.update(self.machine.lost(self.device.index, variant.config["N"]))
        return Passed(self.seconds(variant))

    def time(self, order, limit_s):
        return [self.seconds(variant) for variant in order]


class Mortal(ThreadWorker):
    def __init__(self, state, machine, device):
        super().__init__(state, 1)
        self.is_gone = lambda: device.index in machine.gone

    def submit(self, function, *arguments, limit_s=None):
        def run(state):
            if self.is_gone():
                raise WorkerGone("its machine is off.")
            return function(state, *arguments)

        return super().submit(run)


class Cluster(LocalCluster):
    def measurer(self, backend, state, device):
        return Mortal(state, backend, device)


def tuned(machine, store=None, **settings):
    options = replace(Options(strategy="exhaustive", devices="all", jobs=4, seed=0), **settings)
    with nullcontext(store) if store else Store() as store:
        return Session(store, Cluster()).tune(tt.Job(machine), options)


def statuses(result):
    return {trial.config["N"]: trial.status for trial in result.trials}


COMPLETE = dict.fromkeys(SIZES, "ok") | {29: "build_failed"}


@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("paces", [(1, 1.3, 1), (1.3, 1, 1)])
def test_a_slower_device_changes_no_score(paces, steady):
    machine = Machine(paces, steady=steady)

    (result,) = tuned(machine)

    scores = {trial.config["N"]: trial.score for trial in result.trials if trial.score}
    assert scores == pytest.approx({size: 40 / size for size in SIZES if size != 29})
    assert (result.best, result.speedup) == ({"N": 10}, pytest.approx(4))
    assert machine.checked.keys() == {0, 1, 2}


def test_models_are_tuned_apart_each_with_its_pick():
    results = tuned(Machine([1, 1, 1], models="ABA"))

    assert [(result.device, result.best["N"]) for result in results] == [("A", 10), ("B", 40)]


def test_tune_refuses_devices_of_two_models():
    with pytest.raises(tt.InputError, match=r"different models \(A and B\)"):
        tt.tune(tt.Job(Machine([1, 1], models="AB")), devices="all")


@pytest.mark.parametrize(("wanted", "used"), [(None, {0}), ([2, 1], {1, 2})])
def test_only_the_chosen_devices_are_used(wanted, used):
    tuned(machine := Machine([1, 1, 1]), devices=wanted)

    assert machine.checked.keys() == used


@pytest.mark.parametrize("wanted", [[3], [-1], [], "0", 1])
def test_a_device_that_does_not_exist_is_refused(wanted):
    with pytest.raises(tt.InputError, match=r"0 \(A\), 1 \(A\)"):
        tuned(Machine([1, 1]), devices=wanted)


def test_progress_counts_each_devices_trials():
    seen = []

    def slowly(progress):
        seen.append(progress)
        time.sleep(0.1)

    tuned(Machine([1, 1]), progress=slowly)

    assert seen[-1].devices.keys() == {"0", "1"}
    assert min(seen[-1].devices.values()) > 0 and sum(seen[-1].devices.values()) == seen[-1].done


def once(victims, at):
    """Return a rule that loses some devices at one config's first check."""
    pending = [at]

    def lost(device, size):
        if size in pending:
            pending.clear()
            return victims(device)
        return ()

    return lost


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("at", [40, 10, 20, 28])
def test_a_lost_device_costs_no_trial(at, exclusive):
    (result,) = tuned(Machine([1, 1.3], lost=once(lambda device: [device], at), exclusive=exclusive))

    assert statuses(result) == COMPLETE
    assert result.best == {"N": 10}
    assert sum("was lost" in warning for warning in result.warnings) == 1


def test_a_device_that_is_gone_from_the_start_costs_no_trial_even_an_unbuilt_one():
    machine = Machine([1, 1], steady=True)
    machine.gone.add(1)

    (result,) = tuned(machine, first=[tt.Space({"N": [29]}, default={"N": 29}).default])

    assert statuses(result) == COMPLETE


@pytest.mark.parametrize("at", [12, 20, 28])
def test_no_config_is_blamed_when_a_machine_takes_several_devices_with_it(at):
    all_but_one = once(lambda device: set(range(6)) - {(device + 5) % 6}, at)

    (result,) = tuned(Machine([1] * 6, lost=all_but_one, exclusive=True))

    assert statuses(result) == COMPLETE


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_config_that_loses_two_devices_is_blamed_and_no_other(exclusive):
    machine = Machine([1] * 3, lost=lambda device, size: [device] * (size == 15), exclusive=exclusive)

    (result,) = tuned(machine)

    assert statuses(result) == COMPLETE | {15: "crashed"}
    assert len(machine.gone) == 2


def test_a_device_lost_in_the_final_hands_it_to_another():
    def lost(device, size):
        return [device] * (not machine.gone and sum(each.count(10) for each in machine.checked.values()) == 2)

    machine = Machine([1, 1.3], lost=lost)

    (result,) = tuned(machine)

    assert (result.best, result.speedup, machine.gone) == ({"N": 10}, pytest.approx(4), {0})


def test_losing_every_device_is_an_error_and_the_next_run_resumes():
    with Store() as store:
        with pytest.raises(tt.InputError, match="run again to resume"):
            tuned(Machine([1, 1], lost=once(lambda device: [0, 1], 25)), store)
        (result,) = tuned(Machine([1, 1]), store)

    assert statuses(result) == COMPLETE
    assert result.reused > 1


def test_in_the_callers_process_a_case_is_opened_only_after_builds_that_disturb_timing():
    events = []

    class Watched(Machine):
        def build(self, *what):
            events.append("build")
            return super().build(*what)

        def open(self, *what):
            events.append("open")
            return super().open(*what)

    tt.tune(tt.Job(Watched([1], exclusive=True), tt.Space({"N": [10, 11, 12]}, default={"N": 10})))

    assert events == ["build", "build", "build", "open"]
