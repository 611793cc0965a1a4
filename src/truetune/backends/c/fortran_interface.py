"""What a Fortran procedure takes, and its name for the linker, as gfortran reports them.

The report is that of `-fdump-fortran-original`. In it, macros, kinds and implicit types are all resolved.
"""

import platform
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truetune.core.arguments import Array, Case, Role, Scalar
from truetune.core.dtypes import dtype_named
from truetune.core.errors import InputError, suggest
from truetune.core.notices import Kind, Notice

_NAMESPACE = re.compile(r"(?m)^( *)Namespace:.*\n *procedure name = (\S+)")
_SYMBOL = re.compile(r"(?m)^ *symtree: '[^']*' *\|\| symbol: '([^']*)'((?:.*\n(?! *(?:symtree|code):|CONTAINS))*.*)")
_KINDS = {"REAL": "float", "INTEGER": "int", "LOGICAL": "int", "COMPLEX": "complex"}
_LONG_DOUBLE = "10" if platform.machine() == "x86_64" else "16"  # the kind of NumPy's longdouble, which takes 16 bytes
_RAW = "void"  # stands for a type that NumPy lacks
_REFUSED = "CHARACTER", "CLASS", "ALLOCATABLE", "POINTER", "PROCEDURE", "AS_ASSUMED_RANK"


class Dummy(NamedTuple):
    """A procedure's argument, by Fortran's word for one. `dtype` is NumPy's name, or empty for a derived type."""

    name: str
    type: str  # such as "REAL(8)"
    dtype: str
    rank: int
    has_descriptor: bool  # it has an assumed shape, as in a(:, :)
    attributes: Sequence[str]


class Interface(NamedTuple):
    symbol: str
    is_bound: bool  # it has bind(C)
    dummies: Sequence[Dummy]
    result: str  # the C type of a function's value; empty for a subroutine


def find_interface(report: str, name: str, file: str) -> Interface:
    """`name` is a procedure's own, its `bind(C)` name, or `module::procedure`."""
    wanted_module, _, wanted = name.rpartition("::")
    procedures, found = list(_procedures(report)), []
    for module, procedure, own, symbols in procedures:
        label = re.search(r"binding_label: '([^']+)'", own)
        if (procedure == wanted.lower() or (label and label[1] == wanted)) and wanted_module.lower() in ("", module):
            mangled = f"__{module}_MOD_{procedure}" if module else f"{procedure}_"
            found.append((label[1] if label else mangled, own, symbols))
    if not found:
        raise InputError(f"{file} has no procedure named {name}. {suggest(wanted, (each[1] for each in procedures))}")
    if len(found) > 1:
        raise InputError(f"{file} has {len(found)} procedures named {name}. Choose one as module::{wanted}.")
    ((symbol, own, symbols),) = found
    result = own + "".join(symbols.get(each, "") for each in re.findall(r"result: (\S+)", own))
    if "FUNCTION" in own and re.search(r"Array spec|\((CHARACTER|DERIVED|CLASS)", result):
        raise InputError(f"{name} in {file} returns more than a number. Call it from a subroutine, and tune that.")
    if re.search(r"attributes:.*\bPRIVATE\b", own) and "BIND(C)" not in own:
        raise InputError(f"{name} in {file} is private, so nothing outside its module can call it. Make it public.")
    names = "".join(re.findall(r"Formal arglist:(.*)", own)).split()
    dummies = [_dummy(each, symbols.get(each, ""), name) for each in names]
    return Interface(symbol, "BIND(C)" in own, dummies, _c_type(result) if "FUNCTION" in own else "")


def _c_type(entry: str) -> str:
    """Return the C type of a function's result."""
    if re.search(r"attributes:.*\b(POINTER|ALLOCATABLE)\b", entry):
        return "void *"
    if not (types := re.findall(r"type spec *: \((REAL|INTEGER|LOGICAL|COMPLEX) (\d+)", entry)):
        return ""
    kind, size = types[-1]
    if kind in ("INTEGER", "LOGICAL"):
        return "__int128" if size == "16" else f"__INT{8 * int(size)}_TYPE__"
    real = {"4": "float", "8": "double", _LONG_DOUBLE: "long double"}.get(size, "_Float128")
    return f"{real} _Complex" if kind == "COMPLEX" else real


def _procedures(report: str) -> Iterator[tuple[str, str, str, dict[str, str]]]:
    """Yield each procedure that can be linked to: its module, its name, its entry, and the entries of its symbols."""
    _, *parts = _NAMESPACE.split(report)
    module, in_module = "", dict[str, str]()
    for indent, name, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        symbols = dict(_SYMBOL.findall(text.partition("code:")[0]))
        if not indent:
            module, in_module = (name, symbols) if "(MODULE" in symbols.get(name, "") else ("", {})
            if re.search(r"SUBROUTINE|FUNCTION", symbols.get(name, "")):
                yield "", name, symbols[name], symbols
        elif len(indent) == 2 and name in in_module and not name.startswith("__"):
            yield module, name, in_module[name], symbols


def _dummy(name: str, entry: str, procedure: str) -> Dummy:
    typed = re.search(r"type spec *: \((\w+) (\w+)", entry)
    shape = re.search(r"Array spec:\((\d+) \[\d+\] (\w+)", entry)
    attributes = "".join(re.findall(r"attributes: \((.*)\)", entry)).split()
    kind, size = typed.groups() if typed else ("PROCEDURE", "")
    if refused := {kind, shape[2] if shape else "", *attributes}.intersection(_REFUSED):
        what = min(refused).removeprefix("AS_").replace("_", " ").lower()
        raise InputError(
            f"{procedure} takes {name} as {what}, which a job cannot give. "
            "Call it from a subroutine that takes only numbers and arrays, and tune that."
        )
    dtype = _dtype(kind, size) if kind in _KINDS else ""
    rank = int(shape[1]) if shape else 0
    return Dummy(name, f"{kind}({size})", dtype, rank, bool(shape and shape[2] == "AS_ASSUMED_SHAPE"), attributes)


def _dtype(kind: str, size: str) -> str:
    parts = 2 if kind == "COMPLEX" else 1
    if int(size) <= 8:
        return f"{_KINDS[kind]}{8 * int(size) * parts}"
    return f"{_KINDS[kind]}{128 * parts}" if kind in ("REAL", "COMPLEX") and size == _LONG_DOUBLE else _RAW


def check_arguments(case: Case, dummies: Sequence[Dummy], place: str) -> list[Notice]:
    """Refuse arguments that the procedure would misread. Return notices of those that it may."""
    given, wanted = [each.name.lower() for each in case.arguments], [each.name for each in dummies]
    if len(given) != len(wanted) or (sorted(given) == sorted(wanted) and given != wanted):
        raise InputError(
            f"{place} takes {len(wanted)} arguments ({', '.join(wanted)}), but the job gives {len(given)} "
            f"({', '.join(each.name for each in case.arguments) or 'none'}). Give one for each, in the kernel's order."
        )
    notices = []
    for argument, dummy in zip(case.arguments, dummies, strict=True):
        objection = (
            _against_scalar(argument, dummy) if isinstance(argument, Scalar) else _against_array(argument, dummy)
        )
        if objection:
            shape = f" of rank {dummy.rank}" if dummy.rank else ""
            raise InputError(
                f"{place} takes {dummy.name} as {dummy.type}{shape}, but the argument {argument.name} {objection}"
            )
        if isinstance(argument, Array) and dummy.rank > 1 and not _is_column_major(argument):
            notices.append(Notice(Kind.NOT_COLUMN_MAJOR, name=argument.name, place=place))
    return notices


def _against_scalar(given: Scalar, dummy: Dummy) -> str:
    """Return the end of a sentence that says why the scalar does not fit, or "" if it does."""
    if given.value is None:
        is_null = dummy.type == "DERIVED(c_ptr)" or ("OPTIONAL" in dummy.attributes and "VALUE" not in dummy.attributes)
        return "" if is_null else "is None, and it is not optional."
    if dummy.rank:
        return "is a scalar. Pass an array."
    if "DUMMY(OUT)" in dummy.attributes:
        return "is a scalar. Pass an array, as tt.Out, of one element."
    dtype = given.parameter.dtype
    if dummy.dtype in ("", _RAW, "float128", "complex256"):
        return "is a scalar. Pass it in an array, by reference."
    narrows = ("complex" in dtype and "complex" not in dummy.dtype) or ("float" in dtype and "int" in dummy.dtype)
    return f"is a {dtype}. Pass a {dummy.dtype}." if narrows else ""


def _against_array(given: Array, dummy: Dummy) -> str:
    """Return the end of a sentence that says why the array does not fit, or "" if it does."""
    layout = given.layout
    if given.role is Role.CONSTANT:
        return "is a tt.Constant, which only CUDA kernels take."
    if "VALUE" in dummy.attributes:
        return "" if dummy.type == "DERIVED(c_ptr)" else "is an array. Pass a number."
    if given.role is Role.OUT and "DUMMY(IN)" in dummy.attributes:
        return "is a tt.Out, and it is intent(in). Pass an input as a bare array."
    if given.role is Role.IN and "DUMMY(OUT)" in dummy.attributes:
        return "is read-only, and it is intent(out). Mark it as tt.Out, tt.InOut or tt.Scratch."
    if dummy.has_descriptor and len(layout.shape) != dummy.rank:
        return f"has the shape {layout.shape}. Reshape it."
    if dummy.dtype == _RAW:
        is_raw = layout.dtype.startswith(_RAW)
        return (
            "" if is_raw else f"is an array of {layout.dtype}. NumPy lacks that type, so give its bytes, of type V16."
        )
    as_signed = f"int{8 * layout.itemsize}" if dtype_named(layout.dtype).kind != "f" else ""
    fits = dummy.dtype in ("", layout.dtype, as_signed)
    return "" if fits else f"is an array of {layout.dtype}. Convert it with .astype(np.{dummy.dtype})."


def _is_column_major(array: Array) -> bool:
    strides = [stride for extent, stride in zip(array.layout.shape, array.layout.strides, strict=True) if extent > 1]
    return strides == sorted(strides)
