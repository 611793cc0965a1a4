"""Comparing a job's arguments with the kernel's parameter list, where the source spells that plainly."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from truetune.core.arguments import Parameter, Role
from truetune.core.dtypes import DTYPES, dtype_named
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice

_QUALIFIERS = {"const", "volatile", "restrict", "__restrict", "__restrict__", "__grid_constant__", "std"}
_TYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
    "bool": "bool",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned": "uint32",
    "unsigned int": "uint32",
    "long": "int64",
    "long long": "int64",
    "unsigned long": "uint64",
    "unsigned long long": "uint64",
    "size_t": "uint64",
    "ptrdiff_t": "int64",
    **{f"{name}_t": name for name in DTYPES if "int" in name},
}
_VECTOR = re.compile(r"\b(dim3|(u?(char|short|int|long|longlong)|(__)?half|float|double)(2|3|4|8|16)) \w")


@dataclass(frozen=True)
class Declared:
    """A parameter as the source declares it. `dtype` is None for a type that only the compiler knows."""

    text: str
    name: str
    is_pointer: bool
    dtype: str | None
    default: str | None = None

    @property
    def points_to_const(self) -> bool:
        pointee, *stars = re.split(r"[*\[]", self.text)
        return len(stars) == 1 and "const" in pointee.split()


def find_prototype(code: str, name: str, defaults: bool = False) -> list[Declared] | None:
    """Return the parameters of a function's one definition, or None if macros or overloads could hide them.

    Unless `defaults`, it is also None if one has a default value.

    >>> [each.dtype for each in find_prototype("void f(const float *x, T y, size_t n) {}", "f")]
    ['float32', None, 'uint64']
    """
    found = re.findall(rf"\b{re.escape(name)}\s*\(((?:[^(){{}};]|\([^()]*\))*)\)\s*(?:noexcept\s*)?\{{", code)
    if len(found) != 1 or re.search(r"[#<(]|\.\.\.", found[0]) or ("=" in found[0] and not defaults):
        return None
    texts = [] if found[0].strip() in ("", "void") else [" ".join(text.split()) for text in found[0].split(",")]
    declared = []
    for text, _, default in (map(str.strip, each.partition("=")) for each in texts):
        words = [word for word in re.findall(r"\w+", text.split("[")[0]) if word not in _QUALIFIERS]
        if len(words) < 2:
            return None
        depth = text.count("*") + min(text.count("["), 1)
        dtype = _TYPES.get(" ".join(words[:-1])) if depth < 2 else None
        declared.append(Declared(text, words[-1], depth > 0, dtype, default or None))
    return declared


def check_arguments(given: Sequence[Parameter], declared: Sequence[Declared], place: str) -> list[Notice]:
    """Refuse arguments that cannot be what the kernel takes. Return notices of those that may not be."""
    names, listing = [each.name for each in given], ", ".join(each.text for each in declared)
    if len(given) != len(declared):
        raise InputError(
            f"{place} takes {len(declared)} arguments ({listing}), but the job gives {len(given)} "
            f"({', '.join(names) or 'none'}). Give one for each, in the kernel's order."
        )
    wanted = [each.name for each in declared]
    if sorted(names) == sorted(wanted) and names != wanted:
        raise InputError(f"{place} takes ({listing}), but the job gives ({', '.join(names)}). Use the kernel's order.")
    notices = []
    for argument, parameter in zip(given, declared, strict=True):
        if argument.role and _needs_a_value(argument, parameter):
            raise by_value_error(place, parameter, argument.name)
        if not _fits(argument, parameter):
            kind = "an array" if argument.role else "a scalar"
            raise InputError(
                f"{place} takes {parameter.text}, but the argument {argument.name} is {kind} of type {argument.dtype}. "
                f"Pass {'an array' if parameter.is_pointer else 'a scalar'} of type {parameter.dtype or 'to match'}."
            )
        if argument.role is Role.OUT and parameter.points_to_const:
            raise InputError(
                f"{place} takes {parameter.text}, which it cannot write, but the argument {argument.name} is a tt.Out. "
                "Pass an input as a bare array."
            )
        if _is_reinterpreted(argument, parameter):
            notices.append(
                Notice(
                    Kind.RAW_BYTES,
                    place=place,
                    declared=parameter.text,
                    name=argument.name,
                    given=argument.dtype,
                    wanted=str(parameter.dtype),
                )
            )
    return notices


def _needs_a_value(array: Parameter, parameter: Declared) -> bool:
    """Return whether an array is plainly given for a vector or a struct. A typedef or a struct may hold a pointer."""
    if parameter.is_pointer or "&" in parameter.text:
        return False
    is_the_struct_itself = array.dtype.startswith("void") and "struct" in parameter.text.split()
    return is_the_struct_itself or _VECTOR.search(parameter.text) is not None


def by_value_error(place: str, parameter: Declared, name: str) -> InputError:
    return InputError(
        f"{place} takes {parameter.text} by value, but the argument {name} is an array, which is passed as an address. "
        "Pass a NumPy scalar of a structured type, such as np.array((3, 1), 'f4,f4')[()]."
    )


def _is_reinterpreted(argument: Parameter, parameter: Declared) -> bool:
    if argument.role in (None, Role.SCRATCH) or parameter.dtype is None or argument.dtype.startswith("void"):
        return False
    return DTYPES[parameter.dtype].size != dtype_named(argument.dtype).size


def _fits(argument: Parameter, parameter: Declared) -> bool:
    if argument.role is None and parameter.is_pointer:
        return argument.dtype == "NoneType"
    if parameter.dtype is None:
        return True
    wanted, given = DTYPES[parameter.dtype], dtype_named(argument.dtype)
    if argument.role is None:
        is_float = argument.dtype == "float" or given.kind == "f"
        return argument.dtype == "int" or is_float == (wanted.kind == "f")
    if not parameter.is_pointer:
        return False
    if argument.dtype.startswith("void"):
        return True
    if wanted.kind == "f":
        return given == wanted
    packed = min(wanted.size, given.size) == 1 or given.size == 2  # bytes, or the bits of a short type
    return packed or (given.kind != "f" and given.size == wanted.size)
