"""What is launched for a config of a Triton kernel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truetune.core.arguments import Case
from truetune.core.config import Config


@dataclass(frozen=True)
class TritonOp:
    """A kernel, and how a config and a case's values make a launch of it. `configs` gives each `triton.Config`."""

    kernel: Any
    configs: Callable[[Config], Any]
    by_position: Sequence[str] = ()  # the others go by name
    rest: str | None = None  # the kernel's `*args`, which the case holds as a tuple
    has_setup: bool = False  # which may take arguments of the case that the kernel does not
    pre_hook: Callable[..., Any] | None = None
    grids: Mapping[Config, Any] | None = None  # in place of the case's own grid

    def own(self, case: Case) -> Case:
        """Return a case with only what the kernel is passed, and no data."""
        if self.has_setup:
            case = replace(case, arguments=tuple(each for each in case.arguments if each.name in self.kernel.arg_names))
        return case.without_data()

    def launch(self, config: Config, values: Mapping[str, Any]) -> "HookedLaunch":
        """Return a config's launch. `values` holds the case's arguments by name, and the grid."""
        kwargs = dict(values)
        args = [kwargs.pop(name) for name in self.by_position]
        if self.rest:
            args += kwargs.pop(self.rest)
        if self.grids:
            kwargs["grid"] = self.grids[config]
        return HookedLaunch(self.kernel, self.configs(config), args, {**kwargs, "warmup": False}, self.pre_hook)


class HookedLaunch:
    """A launch of one config on given arguments, with the hooks that Triton would run around it."""

    def __init__(
        self, kernel: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any], pre_hook: Any = None
    ) -> None:
        self.kernel, self._args, self._kwargs = kernel, args, {**kwargs, **config.all_kwargs()}
        self._hooks = [hook for hook in (config.pre_hook, pre_hook) if hook]
        self.named = dict(zip(kernel.arg_names, args, strict=False)) | self._kwargs

    def __call__(self) -> Any:
        self.run_hooks()
        return self.kernel.run(*self._args, **self._kwargs)

    def wrap_functions(self, wrap: Callable[[Any], Any]) -> None:
        """Wrap the user's functions that run with each launch: the hooks, and a grid."""
        self._hooks = [wrap(hook) for hook in self._hooks]
        if callable(grid := self._kwargs.get("grid")):
            self._kwargs["grid"] = wrap(grid)

    def run_hooks(self) -> None:
        for hook in self._hooks:
            hook(self.named)

    def compile(self) -> Any:
        """Return the compiled kernel, and launch nothing. The hooks must have run: one may set a block's shape."""
        return self.kernel.run(*self._args, **self._kwargs | {"warmup": True})
