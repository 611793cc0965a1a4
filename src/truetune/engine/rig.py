"""The parts that a tuning and a check both run on, joined up."""

from collections.abc import Mapping
from contextlib import ExitStack, closing

from truetune.core.backend import Device
from truetune.core.config import Config
from truetune.core.worker import Cluster
from truetune.engine.builds import Builds
from truetune.engine.deadlines import Deadlines
from truetune.engine.device import Lane
from truetune.engine.problem import Problem
from truetune.engine.queue import Intake
from truetune.engine.remote import Builder, Station
from truetune.engine.tasks import Scheduler
from truetune.engine.track import Track
from truetune.engine.trials import Ledger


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
