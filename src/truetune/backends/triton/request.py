"""One call of an autotuned kernel, with all that the decorator was told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.backends.triton.op import HookedLaunch, TritonOp
from truetune.capture.call import Arguments, LiveCall
from truetune.core.config import Config


@dataclass(frozen=True)
class Checks:
    """The decorator's settings for checking."""

    reference: Callable[..., Any] | None = None
    tolerance: Any = None
    scratch: Sequence[str] = ()
    isolate: bool = False
    ranges: Any = None


@dataclass(frozen=True)
class Request:
    """`kernel` is what the tuner wraps. `configs` gives the `triton.Config` for a config of the space."""

    kernel: Any
    source: str  # the kernel's hash, as the store has it
    call: LiveCall
    device: Any
    configs: Callable[[Config], Any]
    checks: Checks
    zeroed: Sequence[str] = ()
    pre_hook: Callable[..., Any] | None = None
    post_hook: Callable[..., Any] | None = None
    do_bench: Callable[..., Any] | None = None
    key_names: Sequence[str] = ()
    hooked: bool = False  # whether any config has a hook of its own
    restored: Sequence[str] = ()  # the names in `restore_value`
    on_live_tensors: bool = False  # configs are timed on the caller's own tensors, and not checked
    in_step: bool = False  # other processes take part in each launch, so all must make the same ones
    grids: Mapping[Config, Any] | None = None  # in place of the call's grid function

    @property
    def runs_users_code(self) -> bool:
        """Whether a trial calls a function of the user's, other than the grid."""
        return bool(self.checks.reference or self.do_bench or self.pre_hook or self.post_hook or self.hooked)

    @property
    def is_timed_alike(self) -> bool:
        """Whether timing may hold a collective, so that every rank must time the same configs in the same order."""
        return bool(self.do_bench or self.in_step)

    @property
    def op(self) -> TritonOp:
        call = self.call
        return TritonOp(
            self.kernel, self.configs, call.by_position, call.rest, pre_hook=self.pre_hook, grids=self.grids
        )

    def compile(self, config: Any) -> Any:
        """Compile a `triton.Config` for the call's own arguments, and launch nothing. Its hook runs."""
        return self.compiler(config)()

    def compiler(self, config: Any, arguments: Arguments | None = None) -> HookedLaunch:
        args, kwargs = arguments or (self.call.args, self.call.kwargs)
        return HookedLaunch(self.kernel, config, args, {**kwargs, "warmup": True})
