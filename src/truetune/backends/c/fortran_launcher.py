"""How a Fortran procedure is called: through a small C function, made once for each list of arguments."""

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from truetune.backends.c.fortran_interface import Dummy, Interface, check_arguments
from truetune.backends.c.launcher import CLauncher, libraries
from truetune.backends.c.returned import DECLARATIONS
from truetune.backends.entry import ENTRY
from truetune.backends.harness import load_helper
from truetune.backends.scalars import scalar_bytes
from truetune.core.arguments import Case, Layout, Scalar
from truetune.core.backend import Runnable
from truetune.core.errors import InputError
from truetune.core.memory import Region
from truetune.core.op import Step
from truetune.devices.host.timer import NativeTimer
from truetune.measure.runner import Misfit
from truetune.toolchain.host_compiler import Compiler

_C_TYPES = {"float32": "float", "float64": "double", "complex64": "float _Complex", "complex128": "double _Complex"}
_C_TYPES |= {f"int{bits}": f"__INT{bits}_TYPE__" for bits in (8, 16, 32, 64)}
_TYPE_CODES = {"INTEGER": 1, "LOGICAL": 2, "REAL": 3, "COMPLEX": 4, "DERIVED": 5}


class FortranLauncher(CLauncher):
    """`compiler` is a C compiler, which builds the function that calls the procedure."""

    def __init__(self, case: Case, timer: NativeTimer, compiler: Compiler) -> None:
        super().__init__(case, timer)
        self._compiler = compiler

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Step:
        symbol, is_bound, dummies, result = runnable.artifact.details["interface"]
        interface = Interface(symbol, is_bound, [Dummy(*each) for each in dummies], result)
        try:
            check_arguments(self._case, interface.dummies, symbol)
            values = self._values(interface, arrays)
        except InputError as error:
            raise Misfit(str(error)) from None
        library = libraries.get(runnable.artifact)
        if not hasattr(library.code, symbol):
            raise Misfit(f"its library does not export {symbol}. Make the procedure public, or give it bind(C).")
        addresses = [each if isinstance(each, int) else ctypes.addressof(each) for each in values]
        procedure = ctypes.cast(library.code[symbol], ctypes.c_void_p)
        table = (ctypes.c_void_p * (len(values) + 2))(*addresses, procedure, ctypes.addressof(self.slot))
        table.values = values  # type: ignore[attr-defined]  # they live as long as their addresses do
        return self._call(library, load_helper(self._compiler, _caller(self._case, interface))[ENTRY], table, arrays)

    def _values(self, interface: Interface, arrays: Mapping[str, Region]) -> list[Any]:
        """Return for each argument an address, or a buffer that holds a scalar or an array's descriptor."""
        values: list[Any] = []
        for given, dummy in zip(self._case.arguments, interface.dummies, strict=True):
            if isinstance(given, Scalar):
                values.append(0 if given.value is None else ctypes.create_string_buffer(_bytes_of(given, dummy)))
            elif dummy.has_descriptor:
                descriptor = _descriptor(arrays[given.name].address, given.layout, dummy, interface.is_bound)
                values.append(ctypes.create_string_buffer(descriptor))
            else:
                values.append(arrays[given.name].address)
        return values


def _bytes_of(given: Scalar, dummy: Dummy) -> bytes:
    if "complex" in dummy.dtype:
        return np.array(given.value, dummy.dtype).tobytes()
    return scalar_bytes(given, dummy.dtype)


def _caller(case: Case, interface: Interface) -> str:
    """Return C that calls the procedure, whose address follows its arguments in a table.

    Scalars are copied, as Fortran may write to them.
    """
    copies, types, passed = [], [], []
    for index, (given, dummy) in enumerate(zip(case.arguments, interface.dummies, strict=True)):
        if isinstance(given, Scalar) and given.value is not None:
            kind, by_value = _C_TYPES[dummy.dtype], "VALUE" in dummy.attributes
            copies.append(f"{kind} copy{index} = *({kind} *)table[{index}];")
            types.append(kind if by_value else "void *")
            passed.append(f"{'' if by_value else '&'}copy{index}")
        else:
            is_handle = dummy.type == "DERIVED(c_ptr)" and "VALUE" not in dummy.attributes
            types.append("void *")
            passed.append(f"&table[{index}]" if is_handle else f"table[{index}]")
    for dummy in interface.dummies:
        if {"OPTIONAL", "VALUE"} <= set(dummy.attributes):  # a hidden argument after all others says that it is present
            types.append("_Bool")
            passed.append("1")
    count, result = len(case.arguments), interface.result or "void"
    call = f"(({result} (*)({', '.join(types) or 'void'}))table[{count}])({', '.join(passed)})"
    body = f"TRUETUNE_KEEP(table[{count + 1}], {call})" if interface.result else f"{call};"
    return f"{DECLARATIONS}void {ENTRY}(void **table) {{ {' '.join(copies)} {body} }}\n"


def _descriptor(address: int, layout: Layout, dummy: Dummy, is_bound: bool) -> bytes:
    """Describe an array of assumed shape: as ISO_Fortran_binding.h does with bind(C), else as gfortran 8 and later do.

    As for an explicit shape, Fortran's first axis is the one whose neighbours are nearest in memory.
    """
    kind, _, size = dummy.type.removesuffix(")").partition("(")
    code, stride, axes = _TYPE_CODES[kind], 1, []
    order = sorted(range(dummy.rank), key=lambda axis: layout.strides[axis])
    spread = iter(axis for axis in order if layout.shape[axis] > 1)  # the stride of an axis of one element says nothing
    for length in layout.shape:
        extent = layout.shape[next(spread)] if length > 1 else length
        axes.append((0, extent, stride * layout.itemsize) if is_bound else (stride, 1, extent))
        stride *= extent
    if is_bound:
        cfi_type = code + (int(size) << 8) if size.isdecimal() else 6
        head = struct.pack("PNibbh", address, layout.itemsize, 1, dummy.rank, 2, cfi_type)
    else:
        offset = -sum(each[0] for each in axes)
        head = struct.pack("PnNibbhn", address, offset, layout.itemsize, 0, dummy.rank, code, 0, layout.itemsize)
    return head + b"".join(struct.pack("3n", *each) for each in axes)
