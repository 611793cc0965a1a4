"""Keeping a grid function, a hook or a reference from the caller's tensors, which it may hold in a closure."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truetune.capture.call import LiveCall, layout_of, view
from truetune.core.memory import Region

_IN_PLACE = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "iand", "ior")}


class Redirection(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sends each write to one of a call's tensors to the same place in `regions`. `written` gets those spans' names.

    If a span had no room for a copy, its region is the live memory. A write there raises an out-of-memory error, unless
    `may_write_live` is set.
    """

    def __init__(
        self, call: LiveCall, regions: Mapping[str, Region], written: set[str], may_write_live: bool = False
    ) -> None:
        super().__init__()
        self._call, self._regions, self._written, self._may_write_live = call, regions, written, may_write_live

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._call_inside, function)

    def _call_inside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if "out" in kwargs:
            kwargs["out"] = self._moved(kwargs["out"])
        elif args and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))):
            args = self._moved(args[0]), *args[1:]
        return function(*args, **kwargs)

    def _moved(self, target: Any) -> Any:
        if not isinstance(target, torch.Tensor) or not target.numel():
            return target
        for span in self._call.spans:
            if span.origin() is target.untyped_storage():
                offset = target.storage_offset() * target.element_size() - span.start
                if offset >= 0 and (layout := layout_of(target, offset)).nbytes <= span.live.size:
                    if self._regions[span.name].address == span.live.address and not self._may_write_live:
                        raise torch.OutOfMemoryError(f"there is no room for a copy of {span.name}")
                    self._written.add(span.name)
                    return view(self._regions[span.name], layout)
        return target
