"""Telling a kernel's calls apart: by a quick key on every launch, and by a name in the store.

A call's name has two hashes. The first is of its kind: its constants, launch options and types, which tensors start at
the same address, and the `ValueTraits` of each number. The second is of its exact numbers.
"""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from truetune.capture.source import NotCapturable, standalone_source
from truetune.capture.tiles import TRITONS_DEFAULTS, Grid, Tile, tiles_of
from truetune.capture.usage import usage_of
from truetune.core.errors import kind_of
from truetune.integrations.triton.keys import FLAGS, OWN_ENTRY, SIMPLE
from truetune.integrations.triton.outlines import ValueTraits
from truetune.keys.digest import digest
from truetune.toolchain.triton.kernels import constexpr_names, variadic_name

_VERSION = 1  # raise it when the calls that one name covers change, so that older picks are no longer served
_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_TRAITS = ValueTraits(())


def quick_key(values: Sequence[Any], keywords: Iterable[str]) -> tuple[Any, ...]:
    """Return a key that calls share only if they have one name and run one binary. It is made on every launch."""
    addresses: dict[int, int] = {}
    entries = [e if type(e) in OWN_ENTRY else FLAGS[e] if type(e) is bool else _entry(e, addresses) for e in values]
    return tuple(entries), tuple(keywords)


def _entry(value: Any, addresses: dict[int, int]) -> Any:
    """Return what stands for an argument. `addresses` numbers the tensors' addresses so far, which shows aliasing."""
    kind = type(value)
    if kind in _TENSORS:
        address = value.data_ptr()
        return "tensor", value.shape, value.dtype, address & 15, addresses.setdefault(address, len(addresses))
    if kind in SIMPLE:
        return FLAGS[value] if kind is bool else value
    if kind is float:
        return "float", value.hex()
    if kind is tuple or kind is torch.Size:
        return "tuple", *[_entry(each, addresses) for each in value]
    if kind is tl.constexpr:
        return "constexpr", _entry(value.value, addresses)
    return ("dtype", value.name) if kind is tl.dtype else ("other", kind_of(value))


@functools.lru_cache(maxsize=4096, typed=True)
def _described(entry: Any, is_constant: bool) -> tuple[str, str]:
    """Return what an argument adds to each of the two hashes in a call's name."""
    match entry:
        case ("other", what):
            raise NotCapturable(f"it takes {what} as an argument")
        case ("tensor", shape, *rest):  # a kernel cannot see a shape, and that of a cache may differ from run to run
            return repr([[(each - 1).bit_length() if each else None for each in shape], *rest]), ""
        case ("tuple", *items):
            kinds, numbers = zip(("", ""), *(_described(each, is_constant) for each in items), strict=True)
            return repr(kinds), repr(numbers)
        case ("float", text) if not is_constant:
            return repr(list(_TRAITS.of("", (float, float.fromhex(text))))), text
    return repr(entry if is_constant or type(entry) is not int else list(_TRAITS.of("", entry))), repr(entry)


class NamedCall(NamedTuple):
    """A launch of a kernel, with its name and the tiles that could be tuned in it."""

    name: str
    values: dict[str, Any]  # the arguments, with their defaults, and the launch options
    numbers: dict[str, Any]  # the same, with any `constexpr` unwrapped
    tiles: dict[str, Tile]

    @property
    def kind(self) -> str:
        return kind_in(self.name)

    @property
    def own(self) -> dict[str, Any]:
        """The program's setting of all that may be tuned."""
        return {name: self.numbers.get(name, TRITONS_DEFAULTS.get(name)) for name in (*self.tiles, *TRITONS_DEFAULTS)}


def kind_in(name: str) -> str:
    return name.partition("-")[0]


class JitKernel:
    """A `triton.jit` function. It has no `source` if that cannot be written out, and `obstacle` then says why."""

    def __init__(self, function: Any) -> None:
        self.function, self.names = function, list(function.arg_names)
        module, name = str(function.fn.__module__), function.fn.__name__
        self.is_inductors = module.startswith("torch._inductor.")  # a copy, for `torch.compile`
        file = module.rpartition(".")[2]
        is_named = file.isidentifier() and not (self.is_inductors or file.startswith("__"))
        self.name: str = f"{file}.{name}" if is_named else name
        self.source = self.obstacle = ""
        self.defaults: dict[str, Any] = {}
        try:
            self._constants = constexpr_names(function)
            parameters = inspect.signature(function.fn).parameters.values()
            self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
            if variadic_name(function):
                raise NotCapturable("it takes *args")
            self.source = standalone_source(function)
        except Exception as error:
            self.obstacle = reason_for(error)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Grid) -> NamedCall:
        if self.obstacle:
            raise NotCapturable(self.obstacle)
        values = self.named(args, kwargs)
        addresses: dict[int, int] = {}
        numbers = {name: each.value if type(each) is tl.constexpr else each for name, each in values.items()}
        entries = {name: _entry(values[name], addresses) for name in sorted(values)}
        is_constant = {name: name in self._constants or name not in self.names for name in entries}
        kinds, exact = zip(*(_described(entry, is_constant[name]) for name, entry in entries.items()), strict=True)
        constants = ((name, numbers[name]) for name in self.names if is_constant[name] or numbers[name] is None)
        known = tuple((name, value) for name, value in constants if type(value) in (*SIMPLE, float))
        usage = usage_of(self.source, known)
        tiles = tiles_of(usage, numbers, grid)
        rules = repr({name: tuple(each._replace(sizes=())) for name, each in tiles.items()})
        kind = digest(_VERSION, repr([list(entries), kinds, [_described(each, False)[0] for each in grid]]), rules)
        return NamedCall(f"{kind[:12]}-{digest(repr([exact, grid]))[:10]}", values, numbers, tiles)


def whole_grid(grid: Sequence[Any]) -> Grid:
    return (*map(int, grid), 1, 1)[:3]


def reason_for(error: Exception) -> str:
    if isinstance(error, NotCapturable):
        return str(error)
    return f"truetune met {type(error).__name__}: {' '.join(str(error).split())[:200]}"
