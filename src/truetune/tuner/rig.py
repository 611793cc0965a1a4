"""The parts that a tuning and a check both run on, joined up."""

from collections.abc import Mapping
from contextlib import ExitStack, closing

from truetune.model.backend import Device
from truetune.model.config import Config
from truetune.model.worker import Cluster
from truetune.tuner.builds import Builds
from truetune.tuner.deadlines import Deadlines
from truetune.tuner.intake import Intake
from truetune.tuner.lane import Lane
from truetune.tuner.ledger import Ledger
from truetune.tuner.problem import Problem
from truetune.tuner.remote import Builder, Station
from truetune.tuner.tasks import Scheduler
from truetune.tuner.track import Track


class Rig:
    """Its workers start when first needed, and close with `workers`."""

    def __init__(self, problem: Problem, ledger: Ledger, cluster: Cluster, workers: ExitStack, started: float) -> None:
        self._problem, self._ledger, self._cluster, self._workers = problem, ledger, cluster, workers
        self.scheduler = Scheduler()
        backend, device, jobs = problem.backend, problem.devices[0], problem.options.jobs
        builder = Builder(backend, device)
        builds = Builds(problem, self.scheduler, lambda: cluster.builders(backend, builder, device, jobs))
        self.builds = workers.enter_context(closing(builds))
        self.deadlines = Deadlines(problem, ledger, builds)
        self.intake = Intake(problem, self.scheduler, ledger, builds, self.deadlines, started)

    def track(self, device: Device, deaths: Mapping[Config, int]) -> Track:
        """Return a track with a worker of its own."""
        problem = self._problem
        worker = self._cluster.measurer(problem.backend, Station(problem.backend, device), device)
        lane = Lane(problem, device, self._workers.enter_context(closing(worker)), self.deadlines)
        return Track(problem, self._ledger, self.builds, self.deadlines, lane, deaths)
