"""An OpenCL kernel's parameter list: as the source spells it, and as the driver reports it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from truetune.backends.compiled import Unit
from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import Case, Scalar
from truetune.core.errors import InputError
from truetune.core.units import counted
from truetune.toolchain.prototype import Declared, by_value_error, check_arguments, find_prototype

_LOCAL = re.compile(r"\b(?:__)?local\b")
_ADDRESS_SPACE = re.compile(r"\b(?:__)?(?:global|private)\b")
_IN_C = {"char": "signed char", **{f"u{name}": f"unsigned {name}" for name in ("char", "short", "int", "long")}}


class OpenCLUnit(Unit):
    def _prototype(self, code: str, name: str, case: Case) -> list[Declared] | None:
        declared = find_prototype(code, name)
        return declared and [_in_c(each.text) for each in declared if not _LOCAL.search(each.text)]


def _in_c(text: str) -> Declared:
    """Return a parameter with the type that it would have in C.

    >>> _in_c("__global const uint *x").dtype, _in_c("float4 x").dtype
    ('uint32', None)
    """
    plain = re.sub(r"\b(?:__)?constant\b", "const", _ADDRESS_SPACE.sub("", text))
    plain = re.sub(r"(?<!signed )\b\w+", lambda word: _IN_C.get(word[0], word[0]), plain)
    (found,) = find_prototype(f"f({plain}) {{", "f") or [Declared(text, "", "*" in text, None)]
    return replace(found, text=text)


def bound(
    parameters: Sequence[str], case: Case, local_bytes: Sequence[int], arrays: Mapping[str, Any], place: str
) -> list[Any]:
    """Return a value for each parameter: one of `arrays`, a scalar's bytes, a size of local memory, or None.

    `parameters` are declarations, as the driver gives them once macros are expanded.
    """
    local = [each for each in parameters if _LOCAL.search(each)]
    if len(local) != len(local_bytes) and (local or any(local_bytes)):
        raise InputError(
            f"{place} takes {counted(len(local), '__local argument')} ({', '.join(local) or 'none'}), "
            f"but shared_bytes gives {len(local_bytes)}. Give the bytes of each there, and leave them out of arguments."
        )
    declared = [_in_c(each) for each in parameters if each not in local]
    check_arguments(case.parameters, declared, place)
    values = (
        _scalar(given, wanted, place) if isinstance(given, Scalar) else _buffer(given.name, wanted, arrays, place)
        for given, wanted in zip(case.arguments, declared, strict=True)
    )
    sizes = (max(size, 1) for size in local_bytes)
    return [next(sizes if each in local else values) for each in parameters]


def _buffer(name: str, wanted: Declared, arrays: Mapping[str, Any], place: str) -> Any:
    if not wanted.text.startswith(("__global", "__constant")):  # the driver says this even of a typedef's pointer
        raise by_value_error(place, wanted, name)
    return arrays[name]


def _scalar(given: Scalar, wanted: Declared, place: str) -> bytes | None:
    if wanted.is_pointer:
        return None
    if wanted.dtype is None and not hasattr(given.value, "dtype"):
        raise InputError(
            f"{place} takes {wanted.text}, a type whose size the driver does not tell. "
            f"Give the argument {given.name} as a NumPy scalar of that type, such as np.float32({given.value})."
        )
    return scalar_bytes(given, wanted.dtype)
