"""A job made ready for one kind of device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from truetune.cases.cases import Cases
from truetune.cases.job import Job
from truetune.core.backend import Artifact, Backend, Device
from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.record import JobInfo
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.engine.session.first_worker import FirstWorker
from truetune.engine.session.options import Options
from truetune.keys.digest import digest
from truetune.keys.versions import KEYS_VERSION
from truetune.resources.screen import over_limit
from truetune.ship.axes import size_axes

_MOST_VALUES_STORED = 1000  # of a parameter with more values, only the first and the last are stored
_BUILD_VERSION = 3  # raise it when a change to our own way of building makes cached artifacts unfit


def build_key(backend: Backend, fingerprint: str, device: Device, config: Config, workload: Workload) -> str:
    """Return a build's key in the cache. `fingerprint` covers the backend and the model of device."""
    return digest(_BUILD_VERSION, fingerprint, backend.build_key(config, workload, device))


@dataclass(frozen=True)
class Problem:
    job: Job
    backend: Backend
    cases: Cases
    devices: Sequence[Device]  # all of one model
    options: Options
    first_worker: FirstWorker | None = None  # None if the cases are made in this process

    @property
    def default(self) -> Config | None:
        return self.backend.default(self.job.space.default)

    def offers(self, config: Config) -> bool:
        """Return whether a config may be picked."""
        return config == self.default or config in self.job.space

    @cached_property
    def adopts(self) -> bool:
        """Whether some output has no reference, so that a config's own output must stand in."""
        checking = self.backend.traits.checking
        if checking.returns and not self.cases[self.workloads[0]].returned:
            return True
        return checking.verifies and (checking.partial_writes or not self.cases.are_referenced)

    @cached_property
    def workloads(self) -> list[str]:
        """The labels of the workloads that are timed."""
        return [workload.label for workload in self.job.workloads]

    @cached_property
    def _backend_fingerprint(self) -> str:
        return self.backend.fingerprint()

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.backend.kind, self._backend_fingerprint, self.devices[0].model)

    @cached_property
    def key(self) -> str:
        """The job's key in the store, which changes when stored trials no longer hold.

        The space is no part of it, so a space can grow.
        """
        cases = sorted(self.cases.keys[each] for each in self.workloads)
        return digest(KEYS_VERSION, self.job.name, self.fingerprint, self._default_key, cases, self.job.each)

    @cached_property
    def _default_key(self) -> object:
        return self.default is not None and (self.default.key, self.signature(self.default))

    def build_key(self, config: Config, workload: Workload) -> str:
        return build_key(self.backend, self.fingerprint, self.devices[0], config, workload)

    def signature(self, config: Config) -> str:
        """Return a hash of how one config is screened, built and launched."""

        def on(workload: Workload) -> object:
            if self.breaks_a_rule(config, workload):
                return "barred"
            build = self.backend.build_key(config, workload, self.devices[0])
            return build, self.backend.launch(config, workload), self._needs(config, workload)

        return digest([on(each) for each in sorted(self.job.workloads, key=lambda workload: workload.label)])

    def joint_signature(self, configs: Sequence[Config]) -> str:
        """Return the signature of a baseline, which may have other configs stand in on some workloads."""
        return " ".join(map(self.signature, configs))

    def untimed_identity(self, config: Config) -> list[object]:
        """Return how a config runs on the workloads of `check_on`, as far as that is known without building for them.

        Configs with the same binaries and launches on the timed workloads are one variant only if this is equal too.
        """
        if not self.job.check_on:
            return []
        timed = {
            self.build_key(config, each): each.label for each in self.job.workloads if not self.screen(config, each)
        }

        def on(workload: Workload) -> object:
            key = self.build_key(config, workload)
            return timed.get(key, key), digest(self.backend.launch(config, workload))

        return [None if self.screen(config, each) else on(each) for each in self.job.check_on]

    def breaks_a_rule(self, config: Config, workload: Workload) -> Failure | None:
        clause = self.job.space._on_axes.broken(config, workload.values)
        return Failure(Status.SCREENED, f"it breaks {clause.label}.") if clause else None

    def screen(self, config: Config, workload: Workload, built: Artifact | None = None) -> Failure | None:
        """Return why a config cannot run on a workload, if so. Ask before its build, and again once it is `built`."""
        device, failure = self.devices[0], None
        if not built:
            failure = self.breaks_a_rule(config, workload) or over_limit(device, self._needs(config, workload))
        return failure or self.backend.screen(config, workload, device, built)

    def _needs(self, config: Config, workload: Workload) -> Mapping[str, int]:
        return call(self.job.needs, config | workload.values, "needs") if self.job.needs else {}

    @cached_property
    def info(self) -> JobInfo:
        space, workloads = self.job.space, self.job.workloads
        return JobInfo(
            name=self.job.name,
            device=self.devices[0].name,
            arch=self.devices[0].arch,
            parameters={
                name: [values[0], values[-1]] if values[_MOST_VALUES_STORED:] else list(values)
                for name, values in space.parameters.items()
            },
            size=space.size,
            default=self.default,
            weights={workload.label: workload.weight for workload in workloads},
            workloads={workload.label: workload.values for workload in workloads},
            max_slowdown=self.options.max_slowdown,
            short_names=self.backend.short_names,
            source=self.backend.source_fingerprint() or self._backend_fingerprint,
            parts={
                "keys": KEYS_VERSION,
                "compiler": self.backend.toolchain(),
                "source": self._backend_fingerprint,
                "checks": digest(self.job.tolerance, self.job.compare),
                "device": digest(self.devices[0].model),
                "default": digest(self._default_key),
                "shapes": self.cases.shapes_key(),
                "values": digest(sorted(self.cases.keys.values())),
            },
            each=self.job.each,
            rules=space._on_axes.texts,
            function_rules=space._on_axes.functions_of(size_axes(workloads)) if space._on_axes else [],
        )
