"""A job made ready for one kind of device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Backend, Device
from truetune.core.calls import call
from truetune.core.config import Config
from truetune.core.digest import digest
from truetune.core.keys import case_key, spelled
from truetune.core.record import JobInfo
from truetune.core.trial import Failure
from truetune.core.workload import Workload
from truetune.engine.options import Options
from truetune.inputs.job import Job
from truetune.resources.screen import over_limit

_LONGEST_AXIS = 1000


@dataclass(frozen=True)
class Problem:
    job: Job
    backend: Backend
    cases: Mapping[str, Case]  # by workload label
    devices: Sequence[Device]  # all of one model
    options: Options

    @property
    def default(self) -> Config | None:
        return self.backend.default(self.job.space.default)

    def offers(self, config: Config) -> bool:
        """Return whether a config may be picked."""
        return config == self.default or config in self.job.space

    @cached_property
    def adopts(self) -> bool:
        """Whether some output has no reference, so that a config's own output must stand in."""
        outputs = [array for case in self.cases.values() for array in case.arrays if array.role.is_output]
        unreferenced = self.job.reference is None or any(array.expected is None for array in outputs)
        return self.backend.traits.checking.verifies and (unreferenced or self.backend.traits.checking.partial_writes)

    @cached_property
    def _backend_fingerprint(self) -> str:
        return self.backend.fingerprint()

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.backend.kind, self._backend_fingerprint, self.devices[0].model)

    @cached_property
    def key(self) -> str:
        """Equal only where stored trials still hold. The space is no part of it, so a space can grow."""
        default = self.default is not None and (self.default.key, self.signature(self.default))
        return digest(self.job.name, self.fingerprint, default, sorted(map(case_key, self.cases.values())))

    def build_key(self, config: Config, workload: Workload) -> str:
        return digest(self.fingerprint, self.backend.build_key(config, workload, self.devices[0]))

    def signature(self, config: Config) -> str:
        """Return a hash of how one config is screened, built and launched."""
        steps = [
            (
                self.backend.build_key(config, each, self.devices[0]),
                self.backend.launch(config, each),
                self._needs(config, each),
            )
            for each in sorted(self.job.workloads, key=lambda workload: workload.label)
        ]
        return digest(spelled(steps))

    def screen(self, config: Config, workload: Workload, built: Artifact | None = None) -> Failure | None:
        device = self.devices[0]
        declared = None if built else over_limit(device.arch, self._needs(config, workload))
        return declared or self.backend.screen(config, workload, device, built)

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
                name: [values[0], values[-1]] if values[_LONGEST_AXIS:] else list(values)
                for name, values in space.parameters.items()
            },
            size=space.size,
            default=self.default,
            weights={workload.label: workload.weight for workload in workloads},
            workloads={workload.label: workload.values for workload in workloads},
            max_slowdown=self.options.max_slowdown,
            short_names=self.backend.short_names,
            source=self.backend.source_fingerprint() or self._backend_fingerprint,
        )
