"""Building and launching a Triton kernel in workers, on a job's cases or on a captured one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from functools import cached_property

from truetune.backends.geometry import Shape, dimensions
from truetune.backends.gpus import require_gpus
from truetune.backends.setup import Setup, with_arguments
from truetune.backends.triton import LAUNCH_OPTIONS
from truetune.backends.triton.op import TritonOp
from truetune.core.arguments import Case, Shapes
from truetune.core.backend import Artifact, Backend, Device, Runner
from truetune.core.calls import resolve
from truetune.core.config import Config
from truetune.core.energy import Meter
from truetune.core.notices import Kind, Notice
from truetune.core.traits import Building, Checking, Counts, Cutoff, Hosting, Sampling, Traits
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.workload import Workload
from truetune.keys.digest import digest
from truetune.resources.screen import launch_over_limit
from truetune.workers.packed import Packed

_IMPORTS = "torch", "triton", "truetune.backends.triton.compiling", "truetune.backends.triton.opening"
_GPU_IMPORTS = *_IMPORTS, "truetune.devices.torch.cuda", "truetune.toolchain.triton.internals:compiler_identity"


class TritonBackend(Backend):
    """`source` is the kernel's hash. A captured case has a grid of its own, which replaces `grid`.

    `run_time_parameters` may change a launch's arguments without changing its binary.
    """

    kind = "TritonBackend"

    def __init__(
        self,
        op: TritonOp,
        source: str,
        cases: Sequence[Case],
        grid: Shape = 1,
        setup: Setup | None = None,
        run_time_parameters: Sequence[str] = (),
    ) -> None:
        from truetune.toolchain.triton.internals import interpreting

        self._packed, self._shapes, self._grid, self._setup = Packed(op, []), Shapes(cases), grid, setup
        self._run_time_parameters = run_time_parameters
        self._fingerprint = digest(source, setup.fingerprint) if setup else source
        self._interpreted = interpreting()
        verifies = any(array.role.is_output for case in cases for array in case.arrays)
        self.notices = [] if verifies else [Notice(Kind.NO_OUTPUT_ARGUMENT)]
        sets_up_on_gpu = setup is not None and any(each.origin.on_gpu for case in cases for each in case.arrays)
        self.traits = Traits(
            Building(cached=False, whole_config=True, opens_gpu=sets_up_on_gpu),
            Hosting(imports=_IMPORTS) if self._interpreted else Hosting(spare=True, gpus=1, imports=_GPU_IMPORTS),
            Checking(verifies, validates=True, launch_options=LAUNCH_OPTIONS),
            Sampling(Counts(2, 3, 5, 9), resolution=0.02) if self._interpreted else Sampling(placements=16),
            Cutoff(2.0 if self._interpreted else 1.0),  # a new worker needs seconds to import torch, so wait instead
        )

    @cached_property
    def _op(self) -> TritonOp:
        """The op is unpickled only where it is needed, since that imports Triton."""
        op: TritonOp = self._packed.value
        return op

    def build_limit_s(self, trial_timeout: float | None) -> float:
        return super().build_limit_s(trial_timeout or 120.0)

    def fingerprint(self) -> str:
        return self._fingerprint

    def set_up_by(self) -> Sequence[str]:
        return [*(self._setup.names if self._setup else ()), *self._run_time_parameters]

    def devices(self) -> list[Device]:
        return [Device("Triton's interpreter")] if self._interpreted else require_gpus()

    def launch(self, config: Config, workload: Workload) -> tuple[int, ...]:
        return dimensions(resolve(self._grid, config | workload.values, "grid"), "grid")

    def screen(self, config: Config, workload: Workload, device: Device, built: Artifact | None) -> Failure | None:
        block = 32 * (config.get("num_warps") or 4), 1, 1
        shared_bytes = built.usage.get("shared_bytes", 0) if built else 0
        return launch_over_limit(device, self.launch(config, workload), block, shared_bytes)

    def build_key(self, config: Config, workload: Workload, device: Device) -> str:
        return config.key + workload.label

    def build(self, config: Config, workload: Workload, device: Device) -> Artifact | Failure:
        if self._interpreted:
            return Artifact(digest(config.key))
        from truetune.backends.triton.compiling import compile_for

        case = self._shapes[workload]
        if self._setup:  # the compiler needs the types of what it makes
            try:
                case = with_arguments(case, self._setup.made_of_zeros(config, case, device.index))
            except CandidateError as error:
                return Failure(Status.BUILD_FAILED, f"on inputs of zeros, {error.failure.detail}")
        return compile_for(device, self._op, config, case)

    def warm(self, device: Device) -> None:
        from truetune.backends.triton.opening import use_device

        use_device(device)

    def free_bytes(self, device: Device) -> int | None:
        from truetune.backends.triton.opening import free_bytes

        return free_bytes()

    def meter(self, device: Device) -> Meter | None:
        from truetune.devices.energy import meter_for

        return meter_for(device)

    def open(self, device: Device, case: Case) -> AbstractContextManager[Runner]:
        from truetune.backends.triton.opening import open_runner

        return closing(open_runner(device, self._op, case, self._setup))
