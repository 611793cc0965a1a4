"""One call of an autotuned kernel, with all that the decorator was told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.backends.triton.call import Call
from truetune.core.config import Config


@dataclass(frozen=True)
class Checks:
    """The decorator's settings for checking."""

    reference: Callable[..., Any] | None = None
    tolerance: Any = None
    scratch: Sequence[str] = ()
    isolate: bool = False


@dataclass(frozen=True)
class Request:
    """`kernel` is what the tuner wraps. `configs` gives the `triton.Config` for a config of the space."""

    kernel: Any
    call: Call
    device: Any
    configs: Callable[[Config], Any]
    checks: Checks
    zeroed: Sequence[str] = ()
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] | None = None
    do_bench: Callable[..., Any] | None = None
    key_names: Sequence[str] = ()
    hooked: bool = False  # whether any config has a hook of its own

    def compile(self, config: Any, arguments: tuple[Sequence[Any], Mapping[str, Any]] | None = None) -> Any:
        """Compile a `triton.Config` for the call's arguments or for others, and launch nothing. Its hook runs."""
        args, kwargs = arguments or (self.call.args, self.call.kwargs)
        return HookedLaunch(self.kernel, config, args, {**kwargs, "warmup": True})()


class HookedLaunch:
    """A launch of one config on given arguments, with the hooks that Triton would run around it."""

    def __init__(
        self, kernel: Any, config: Any, args: Sequence[Any], kwargs: Mapping[str, Any], pre_hook: Any = None
    ) -> None:
        self.kernel, self._args, self._kwargs = kernel, args, {**kwargs, **config.all_kwargs()}
        self._hooks = [hook for hook in (config.pre_hook, pre_hook) if hook]
        self.named = dict(zip(kernel.arg_names, args, strict=False)) | self._kwargs

    def __call__(self) -> Any:
        for hook in self._hooks:
            hook(self.named)
        return self.kernel.run(*self._args, **self._kwargs)
