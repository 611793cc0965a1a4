"""Compiling one config."""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from truetune.backends.triton.op import TritonOp
from truetune.capture.case import values_of, with_views
from truetune.core.arguments import Case
from truetune.core.backend import Artifact, Device
from truetune.core.config import Config
from truetune.core.memory import Region
from truetune.core.trial import Failure, Status
from truetune.keys.digest import digest
from truetune.toolchain.triton import internals
from truetune.toolchain.triton.failures import failure_of
from truetune.toolchain.triton.precision import read_errors


@dataclass
class AbsentDriver:
    """Lets Triton compile for a device that this process does not open."""

    target: Any
    device: int = 0

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return self.target


def artifact_of(compiled: Any, code: bytes = b"") -> Artifact:
    identity, usage = digest(*internals.identity_of(compiled)), internals.usage_of(compiled)
    errors = read_errors(internals.ir_of(compiled))
    return Artifact(identity, code, usage, rounding=errors.rounding, narrowing=errors.narrowing, drift=errors.drift)


def compile_for(device: Device, op: TritonOp, config: Config, case: Case) -> Artifact | Failure:
    """Compile in a process that has no device. The artifact's code is what Triton's cache holds for the config."""
    internals.use_driver(AbsentDriver(GPUTarget("cuda", int(device.arch.replace(".", "")), 32)))
    try:
        launch = op.launch(config, {"grid": (1,)} | values_of(op.own(case), _without_memory(case)))
        launch.run_hooks()
        compiled = launch.compile()
    except Exception as error:
        return failure_of(error, Status.BUILD_FAILED)
    return artifact_of(compiled, pickle.dumps(internals.cache_entry_of(compiled)))


def _without_memory(case: Case) -> dict[str, Region]:
    """Return regions that hold nothing, and are aligned as the checker's will be. Triton compiles for that."""
    owner = torch.empty(0, dtype=torch.uint8, device="meta")
    return with_views(case, {each.name: Region(each.misalignment, 0, owner) for each in case.held})
