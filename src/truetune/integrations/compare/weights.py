"""Varying a model's constant weights, such as a norm's ones and zeros. They would hide a rewrite that ignores them."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from truetune.cases.trees import arrays_in, substituted
from truetune.core.patching import replaced
from truetune.keys.digest import digest

WeightKind = tuple[str, int]  # what a constant weight is ("scale", "shift" or a statistic's name), and its size

_SPREAD = 0.25  # the most that a zero moves, and the share by which any other constant may
_STATISTICS = "running_mean", "running_var"  # the buffers of torch's norms


class Variation:
    """Varies the weights of one model. The n-th weight of a kind gets the same draws in every model."""

    def __init__(self, most: Mapping[WeightKind, int] | None = None) -> None:
        """`most` limits how many of each kind vary."""
        self.counts = Counter[WeightKind]()
        self._most = most
        # Each varied weight's place among those of its kind, by its id. The weight is held, so that no id is reused.
        self._numbers: dict[tuple[int, WeightKind], tuple[int, Any]] = {}
        self._statistics: list[tuple[str, Any]] = []  # buffers to vary later, since their norms may yet fill them

    def vary(self, weight: Any, statistic: str = "") -> None:
        """Change a weight in place if it is a constant. A scale is multiplied, to keep a factor folded into it."""
        if not is_constant(weight):
            return
        torch, is_zero = sys.modules["torch"], not weight.any()
        kind = statistic or ("shift" if is_zero else "scale"), weight.numel()
        if (id(weight), kind) not in self._numbers:
            if self._most is not None and self.counts[kind] >= self._most.get(kind, 0):
                return
            self._numbers[id(weight), kind] = self.counts[kind], weight
            self.counts[kind] += 1
        number, _ = self._numbers[id(weight), kind]
        generator = torch.Generator().manual_seed(int(digest(kind, number)[:8], 16))
        draws = torch.rand(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
        change = (_SPREAD * (2 * draws - 1)).to(weight.device)
        weight.data.copy_(change if is_zero else weight.data.float() * (1 + change))

    def made(self, make: Callable[[], Any]) -> Any:
        """Make a model. Each weight varies as soon as it is set, so that the model may fold it into others."""
        with self._while_making():
            model = make()
        self._vary_statistics()
        varied = {key for key, _ in self._numbers}
        for weight in model.parameters():
            if id(weight) not in varied or weight.numel() > 1:
                self.vary(weight)
        return model

    @contextmanager
    def _while_making(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        modules, empty = torch.nn.modules.module, torch.empty

        def varying(initialize: Callable[..., Any]) -> Callable[..., Any]:
            def initialize_and_vary(*arguments: Any, **keywords: Any) -> Any:
                if isinstance(tensor := initialize(*arguments, **keywords), torch.nn.Parameter):
                    self.vary(tensor)
                return tensor

            return initialize_and_vary

        def unset(*arguments: Any, **keywords: Any) -> Any:
            """Fresh memory often holds zeros, which would look like a constant weight."""
            tensor = empty(*arguments, **keywords)
            if tensor.is_floating_point() and tensor.itemsize > 1:
                tensor.data.fill_(torch.nan)
            return tensor

        def note_buffer(module: Any, name: str, buffer: Any) -> None:
            if name in _STATISTICS:
                self._statistics.append((name, buffer))

        with ExitStack() as stack:
            stack.enter_context(replaced(torch, "empty", unset))
            for name in "ones_", "zeros_", "constant_":
                stack.enter_context(replaced(torch.nn.init, name, varying(getattr(torch.nn.init, name))))
            stack.enter_context(modules.register_module_parameter_registration_hook(lambda _, __, new: self.vary(new)))
            stack.enter_context(modules.register_module_buffer_registration_hook(note_buffer))
            stack.enter_context(modules.register_module_module_registration_hook(lambda *_: self._vary_statistics()))
            yield

    def _vary_statistics(self) -> None:
        while self._statistics:
            name, buffer = self._statistics.pop(0)
            self.vary(buffer, name)


def is_constant(weight: Any) -> bool:
    """Return whether all of a float weight's elements are equal. A single element counts only if it is 0 or 1."""
    torch = sys.modules["torch"]
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.is_meta or weight.layout != torch.strided:
        return False
    if not (weight.is_floating_point() and weight.itemsize > 1 and weight.numel()):
        return False
    first = weight[(0,) * weight.ndim].item()
    if weight.numel() == 1:
        return first in (0, 1)
    return bool(weight[(-1,) * weight.ndim].item() == first and (weight == first).all())


def with_varied_weights(arguments: Any) -> Any:
    """Return `arguments` with copies of its torch modules, in which the constant weights have been varied."""
    return _VariedArguments(arguments) if callable(arguments) else _varied(arguments)


class _VariedArguments:
    """Has the signature and the module of the function that it wraps, and is sent to workers as that would be."""

    def __init__(self, arguments: Callable[..., Any]) -> None:
        self.__wrapped__ = arguments
        self.__module__ = getattr(getattr(arguments, "func", arguments), "__module__", __name__)

    def __call__(self, *values: Any, **named: Any) -> Any:
        return _varied(self.__wrapped__(*values, **named))


def _varied(given: Any) -> Any:
    if not isinstance(given, Mapping) or not (torch := sys.modules.get("torch")):
        return given
    found = {path: each for name, value in given.items() for path, each in arrays_in(str(name), value).items()}
    variation, copies = Variation(), {}
    for path, (weight, is_weight, _) in found.items():
        is_parameter, name = isinstance(weight, torch.nn.Parameter), path.rpartition(".")[2]
        if is_weight and (is_parameter or name in _STATISTICS) and id(weight) not in copies and is_constant(weight):
            copy = weight.detach().clone()
            copies[id(weight)] = torch.nn.Parameter(copy, weight.requires_grad) if is_parameter else copy
            variation.vary(copies[id(weight)], "" if is_parameter else name)
    holders = {each.argument for each in found.values() if id(each.value) in copies}
    if not holders:
        return given
    arrays = {id(each.value): each.value for each in found.values()} | copies
    return {
        name: substituted(name, value, arrays) if name in holders else copies.get(id(value), value)
        for name, value in given.items()
    }


def counterparts(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Return the name in `new` of each weight in `old`. Weights are paired by name, and the rest by shape and order.

    Those of one shape are paired by order only if both models have equally many of them left.
    """
    pairs = {name: name for name in old if name in new and new[name].shape == old[name].shape}
    for shape in {each.shape for each in old.values()}:
        ours = [name for name, each in old.items() if each.shape == shape and name not in pairs]
        theirs = [name for name, each in new.items() if each.shape == shape and name not in pairs.values()]
        if len(ours) == len(theirs):
            pairs |= zip(ours, theirs, strict=True)
    return pairs


def copy_weights(old: Any, new: Any) -> None:
    """Give a model the parameters and buffers of another, as far as it has counterparts for them."""
    ours, theirs = _weights_of(old), _weights_of(new)
    for name, counterpart in counterparts(ours, theirs).items():
        theirs[counterpart].data.copy_(ours[name])


def have_equal_weights(one: Any, other: Any) -> bool:
    """Compare two models of one class. NaN equals NaN here, since it fills the memory that a model has not set."""
    pairs = zip(_weights_of(one).values(), _weights_of(other).values(), strict=True)
    return all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs)


def _weights_of(model: Any) -> dict[str, Any]:
    """Return parameters and buffers by name, without those of lazy layers, which have no values before a first call."""
    named = *model.named_parameters(), *model.named_buffers()
    return {name: each for name, each in named if not sys.modules["torch"].nn.parameter.is_lazy(each)}
