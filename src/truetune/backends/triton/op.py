"""What is launched for a config of a Triton kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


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
        return self.run_kernel()

    def wrap_functions(self, wrap: Callable[[Any], Any]) -> None:
        """Wrap the user's functions that run with each launch: the hooks, and a grid."""
        self._hooks = [wrap(hook) for hook in self._hooks]
        if callable(grid := self._kwargs.get("grid")):
            self._kwargs["grid"] = wrap(grid)

    def run_hooks(self) -> None:
        for hook in self._hooks:
            hook(self.named)

    def run_kernel(self) -> Any:
        return self.kernel.run(*self._args, **self._kwargs)
