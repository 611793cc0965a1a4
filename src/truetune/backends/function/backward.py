"""The backward of a torch function. Its gradients are further outputs, which the baseline decides."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truetune.cases.gradients import cotangent, dense, held_tensors, requiring_grad, run_backward, seeds_of
from truetune.core.arguments import GRADIENT
from truetune.core.config import Config
from truetune.core.trial import CandidateError, Failure, Status

_TO_SKIP = "If no caller needs gradients, turn off requires_grad, or run under torch.no_grad()."


class _Zeros(NamedTuple):
    """Stands for a gradient that a backward rightly left out, so that making the zeros is not timed with it."""

    like: Any


def as_tensors(gradients: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Backward.gradients` gave, with zeros for each gradient that was left out."""
    return {
        name: sys.modules["torch"].zeros_like(each.like) if isinstance(each, _Zeros) else each
        for name, each in gradients.items()
    }


@dataclass
class Backward:
    """What the baseline's backward starts from, and which gradients it gives. An empty one asks for none."""

    seeds: dict[str, int] = field(default_factory=dict)  # by output. Empty if the function runs its own backward
    kinds: dict[str, tuple[Any, Any, Any]] = field(default_factory=dict)  # each such output's shape, type and device
    arguments: list[str] = field(default_factory=list)  # those that the baseline gives a gradient, or detaches
    weights: dict[str, Any] = field(default_factory=dict)  # the baseline's own tensors that get a gradient
    zero: set[str] = field(default_factory=set)  # those whose gradient is all zeros, which is as good as none
    is_inside: bool = False  # the function runs its own backward
    _held: dict[Config, dict[str, Any]] = field(default_factory=dict)  # the tensors that each config holds
    _paired: dict[Config, dict[str, Any]] = field(default_factory=dict)  # each config's counterparts of `weights`

    @staticmethod
    def learnt(
        function: Callable[..., Any], returned: Mapping[str, Any], arrays: Mapping[str, Any], is_inside: bool
    ) -> tuple["Backward", dict[str, Any]]:
        """Run whatever backward a call has. Return its description, and the gradients as outputs."""
        arguments, seeds = requiring_grad(arrays), {} if is_inside else seeds_of(returned)
        kinds = {name: (returned[name].shape, returned[name].dtype, returned[name].device) for name in seeds}
        found = Backward(seeds, kinds, is_inside=is_inside)
        leaves = requiring_grad(arguments | _apart(held_tensors(function), arguments)) if seeds else arguments
        if seeds:
            try:
                found._run(returned, leaves, found.cotangents())
            except RuntimeError as error:  # as from an operator without a derivative, or a graph that is used up
                if "memory" in str(error) or "CUDA error" in str(error):
                    raise
                return Backward(), {}
        gradients = _taken(leaves)
        if is_inside:  # a gradient that is also returned is compared as an output, so it need not be in `.grad`
            gradients = {k: v for k, v in gradients.items() if not any(_same(v, e) for e in returned.values())}
        if not gradients:
            return Backward(is_inside=is_inside), {}
        if seeds:  # a rewrite must give no gradient to an argument that the baseline detaches
            zeros_like = sys.modules["torch"].zeros_like
            gradients |= {name: zeros_like(each) for name, each in arguments.items() if name not in gradients}
        found.arguments = [name for name in gradients if name in arguments]
        found.weights = {name: leaves[name] for name in gradients if name not in arguments}
        found.zero = {name for name, each in gradients.items() if not each.count_nonzero()}
        return found, {GRADIENT + name: each for name, each in gradients.items()}

    def __bool__(self) -> bool:
        return bool(self.arguments or self.weights)

    def cotangents(self) -> list[Any]:
        return [cotangent(self.seeds[name], *kind) for name, kind in self.kinds.items()]

    def gradients(
        self,
        config: Config,
        function: Callable[..., Any],
        returned: Mapping[str, Any],
        arrays: Mapping[str, Any],
        cotangents: list[Any],
    ) -> dict[str, Any]:
        """Run a call's backward, and return the gradients for `as_tensors`. It does not wait for the device.

        The first time for a config, this pairs its weights with the baseline's. Those without a pair are left out.
        """
        leaves = {name: arrays[name] for name in self.arguments}
        if config not in self._held:
            self._held[config] = held_tensors(function) if self.weights else {}
        held = {f"held {name}": each for name, each in requiring_grad(self._held[config]).items()}
        if self.seeds:
            self._run(returned, leaves | held | self.weights, cotangents)
        if config not in self._paired:
            self._paired[config] = self._pair(self._held[config])
        leaves |= self._paired[config]
        gradients = _taken(leaves)
        _taken(held)  # or the next backward would add to them
        for name in leaves.keys() - gradients.keys():
            if name not in self.zero:
                raise wrong(f"it gives no gradient for {name}, where the baseline gives one. {_TO_SKIP}")
            gradients[name] = _Zeros(leaves[name])
        return {GRADIENT + name: gradients[name] for name in leaves}

    def unpaired(self, config: Config) -> list[str]:
        """Return the baseline's weights for which a config has no counterpart."""
        return [name for name in self.weights if name not in self._paired.get(config, self.weights)]

    def leave_out(self, weights: list[str]) -> None:
        for table in (self.weights, *self._paired.values()):
            for name in weights:
                table.pop(name, None)

    def _run(self, returned: Mapping[str, Any], leaves: Mapping[str, Any], cotangents: list[Any]) -> None:
        """Leave the gradients in `.grad`, as a training step does. `autograd.grad` cannot run every backward."""
        torch = sys.modules["torch"]
        for name, (shape, *_) in self.kinds.items():
            if not isinstance(returned.get(name), torch.Tensor) or returned[name].shape != shape:
                raise wrong(f"it does not return {name} as a tensor of shape {list(shape)}.")
            if not returned[name].requires_grad:
                raise wrong(f"it cuts off the gradient: {name} has no backward, as the baseline's has. {_TO_SKIP}")
        _taken(leaves)
        run_backward([returned[name] for name in self.kinds], cotangents)

    def _pair(self, held: Mapping[str, Any]) -> dict[str, Any]:
        """Find each of the baseline's weights among a config's tensors, just after its backward.

        If the config trains other weights, such as fused or rescaled ones, they may stand for those that it lacks.
        """
        paired = {}
        for name, weight in self.weights.items():
            if weight.grad is not None:
                paired[name] = weight
                continue
            equal = {path: each for path, each in held.items() if _same(each, weight)}
            equal = {path: each for path, each in equal.items() if each.grad is not None} or equal
            is_unique = sum(_same(each, weight) for each in self.weights.values()) == 1
            if is_unique and len(equal) == 1:
                matches = list(equal)
            elif name in equal:
                matches = [name]
            else:  # the same path within another object, as `new.bias` for `old.bias`
                matches = [path for path in equal if path.partition(".")[2] == name.partition(".")[2]]
            if len(matches) == 1:
                paired[name] = equal[matches[0]]
        trains_others = any(each.grad is not None for each in _apart(held, paired).values())
        return paired if trains_others else self.weights | paired


@contextmanager
def backwards_to(arrays: Mapping[str, Any]) -> Iterator[list[bool]]:
    """Give a list that gets an entry if the block runs a backward to any of the arrays.

    A backward that keeps its graph does not count, since it is part of the forward.
    """
    seen: list[bool] = []

    def note(gradient: Any) -> None:
        if not sys.modules["torch"].is_grad_enabled():
            seen.append(True)

    with ExitStack() as stack:
        for each in requiring_grad(arrays).values():
            stack.enter_context(each.register_hook(note))
        yield seen


def _taken(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Return the gradients that some tensors have, and leave them none."""
    gradients = {name: dense(each.grad) for name, each in leaves.items() if each.grad is not None}
    for name in gradients:
        leaves[name].grad = None
    return gradients


def _apart(tensors: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tensors that are not among some others, under names that those do not have."""
    ids = set(map(id, others.values()))
    return {f"{name} (held)" if name in others else name: e for name, e in tensors.items() if id(e) not in ids}


def _same(one: Any, other: Any) -> bool:
    if not isinstance(other, sys.modules["torch"].Tensor):
        return False
    is_alike = (one.shape, one.dtype, one.device, one.layout) == (other.shape, other.dtype, other.device, other.layout)
    return is_alike and bool(one.equal(other))


def wrong(detail: str) -> CandidateError:
    return CandidateError(Failure(Status.WRONG, detail))
