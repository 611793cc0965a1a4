"""A copy of a call in a worker, where a config's first launch may fault or hang."""

import pickle
from typing import Any

from truetune.workers.alarm import alarm


def pack_call(request: Any) -> bytes:
    """Return all that a worker needs to repeat a call. Its tensors go as the bytes of their spans."""
    from truetune.devices.torch.memory import TorchMemory
    from truetune.workers.code_pickling import dumps

    memory, call = TorchMemory(request.device), request.call
    spans = [(span.name, span.live.address % 256, memory.download(span.live), span.members) for span in call.spans]
    copied = {index for span in call.spans for index in span.members}
    numbers = iter(range(len(call.pointers)))
    args, kwargs = call.mapped(
        lambda _, tensor: tensor.new_empty(1, device="cpu") if next(numbers) in copied else tensor
    )
    return dumps((request.kernel, args, kwargs, spans, call.tables, request.device, request.pre_hook, request.zeroed))


class Rehearsal:
    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def warm(self) -> None:
        import torch

        from truetune.backends.triton.compiling import provide_allocator
        from truetune.capture.call import LiveCall, Span
        from truetune.devices.torch.memory import TorchMemory
        from truetune.verify.buffer import GUARD

        packed = pickle.loads(self._packed)
        self._kernel, args, kwargs, spans, tables, self._device, self._pre_hook, self._zeroed = packed
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_device(self._device)
        provide_allocator(self._device)
        self._memory, self._call = TorchMemory(self._device), LiveCall.of(self._kernel, args, kwargs, None)
        self._call.tables, self._regions = tables, {}
        for name, shift, data, members in spans:
            self._call.spans.append(Span(name, self._memory.allocate(len(data)), members))
            self._memory.upload(self._call.spans[-1].live, data)
            self._regions[name] = self._memory.allocate(len(data) + 3 * GUARD).part(GUARD + shift, len(data))

    def launch(self, packed_config: bytes, grid: Any, limit_s: float) -> None:
        """A `grid` takes the place of the call's own."""
        from truetune.backends.triton.compiling import as_candidate_failure
        from truetune.backends.triton.request import HookedLaunch
        from truetune.devices.torch.timer import synchronize

        for span in self._call.spans:
            self._memory.copy(self._regions[span.name], span.live)
        args, kwargs = self._call.on(self._regions)
        kwargs = {**kwargs, "grid": grid or kwargs["grid"]}
        launch = HookedLaunch(self._kernel, pickle.loads(packed_config), args, kwargs, self._pre_hook)
        for name in self._zeroed:
            launch.named[name].zero_()
        with as_candidate_failure(self._device):
            if self._device.type == "cpu":  # the interpreter runs the kernel inside the call
                with alarm(limit_s):
                    launch()
                return
            launch()
            with alarm(limit_s):
                synchronize(self._device)
