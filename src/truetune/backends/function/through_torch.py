"""Running a function on a GPU that only torch can reach, as AMD's are. Its arrays are compared on the host."""

import functools
from collections.abc import Sequence

import torch

from truetune.core.backend import Device
from truetune.core.memory import Memory, Region
from truetune.core.op import Step
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.call_timer import CallTimer, HostCall
from truetune.devices.torch.devices import describe
from truetune.devices.torch.memory import TorchMemory
from truetune.devices.torch.timer import FLUSH_BYTES


def torch_gpus() -> list[Device]:
    """Return the GPUs that torch sees. It calls AMD's "cuda" too."""
    return [describe(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]


@functools.cache
def torch_instruments(device: Device, hot: bool) -> tuple[Memory, CallTimer]:
    torch.cuda.set_device(device.index)
    gpu = torch.device("cuda", device.index)
    return TorchMemory(gpu), _Timer(gpu, hot)


class _Timer(CallTimer):
    """Times by the clock until the whole GPU is idle, since torch's events would miss the work of other streams."""

    def __init__(self, gpu: torch.device, hot: bool) -> None:
        self.gpu = gpu.index
        self._flush = None if hot else torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=gpu)
        super().__init__(hot)

    def finish(self) -> None:
        try:
            torch.cuda.synchronize(self.gpu)
        except RuntimeError as error:
            said = str(error).partition("\n")[0]
            raise CandidateError(Failure(Status.CRASHED, f"the GPU stopped it: {said}."), fatal=True) from None

    def _sample(self, launch: HostCall, ready: Step, limit_s: float, data: Sequence[Region]) -> float:
        def ready_and_cold() -> None:
            ready()
            if self._flush is not None:
                self._flush.zero_()
                self.finish()

        return super()._sample(launch, ready_and_cold, limit_s, data)
