"""Timing a call's configs on the caller's own tensors, as Triton's tuner does, where trials on copies cannot work."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from truetune.backends.triton.call_runner import CallRunner, Findings
from truetune.backends.triton.request import Request
from truetune.capture.access import FOREIGN, Access
from truetune.capture.call import Span, view
from truetune.capture.case import Stated, case_of
from truetune.capture.tables import reachable, through_tables
from truetune.core.backend import Passed, Runnable
from truetune.core.memory import Memory
from truetune.core.timer import Timer
from truetune.core.trial import Failure
from truetune.devices.host.cpu import usable_bytes
from truetune.devices.torch.memory import as_tensor
from truetune.devices.torch.timer import synchronize

_HOST_SHARE = 0.25  # of its memory, for saved tensors that do not fit on the device


class UncheckedRunner(CallRunner):
    """Saves each tensor that a trial is known to change, and puts it back before each launch and at the end.

    Where other processes take part, it puts back only those in `restore_value`: the rest may hold their signals.
    """

    def __init__(self, request: Request, memory: Memory, timer: Timer, findings: Findings) -> None:
        super().__init__(request, memory, timer, findings)
        self._saved: dict[tuple[int, int], tuple[Any, Any]] = {}  # by address and size: a tensor, and its first values
        self._fitted: Access | None = None
        case = case_of(request.call, Access(), Stated(), memory)
        self._use(replace(case, storages=()), self._prepare)  # so the checker holds no array

    def close(self) -> None:
        with suppress(RuntimeError):  # the device is lost
            for live, saved in reversed(self._saved.values()):
                live.copy_(saved)
            synchronize(self._request.device)
        super().close()

    def _judge(self, runnable: Runnable, limit_s: float, adopt: bool) -> Passed | Failure:
        if not self._request.in_step:
            return self._runner.check(runnable, limit_s)
        return Passed(self._answer(runnable, limit_s))

    def _prepare(self) -> None:
        request = self._request
        for live, saved in reversed(self._saved.values()):
            if live.device == saved.device:  # one that waits on the host is too slow to put back each time
                live.copy_(saved)
        for span in request.call.spans:
            for index, layout in span.members.items():
                if request.call.pointers[index][0] in request.zeroed:
                    view(span.live, layout).zero_()

    def _fit(self, limit_s: float) -> None:
        request, call = self._request, self._request.call
        if self._fitted == self._findings.access:
            return
        self._fitted = self._findings.access
        access = Access() if request.in_step else through_tables(self._fitted, call)
        named = {i for i, (name, _) in enumerate(call.pointers) if name in (*request.restored, *request.zeroed)}
        if FOREIGN in access.writes:
            call = call.reaching([("", tensor) for tensor in reachable(call)])
            named |= set(range(len(request.call.pointers), len(call.pointers)))
        for span in call.spans:
            if (named | access.writes) & span.members.keys():
                self._save_span(span, is_read=bool((named | access.reads) & span.members.keys()))
        for index in (named | access.writes) & call.uncopied():
            if isinstance(tensor := call.pointers[index][1], torch.Tensor):
                self._saved.setdefault((tensor.data_ptr(), tensor.nbytes), (tensor.data, tensor.clone()))

    def _save_span(self, span: Span, is_read: bool) -> None:
        """Save a span on the device, or else on the host.

        If the device is full, a span that is only written is not saved, since the caller's own launch writes it again.
        """
        live, key = as_tensor(span.live), span.live[:2]
        if key in self._saved:
            return
        try:
            self._saved[key] = live, as_tensor(self._memory.allocate(span.live.size)).copy_(live)
        except torch.OutOfMemoryError:
            if not is_read:
                return
            if sum(size for _, size in [key, *self._saved]) > _HOST_SHARE * usable_bytes():
                raise MemoryError from None
            self._saved[key] = live, live.to("cpu", copy=True)
