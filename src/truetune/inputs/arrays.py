"""Reading users' arrays, from NumPy, DLPack or the CUDA array interface, onto the host."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout
from truetune.core.dtypes import DTYPES
from truetune.core.errors import InputError, kind_of
from truetune.core.memory import Region
from truetune.devices.host.memory import bytes_of
from truetune.verify.records import clear_padding
from truetune.verify.values import FOREIGN, decode, encode

_DLPACK_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DLPACK_KINDS |= {10: "float8_e4m3fn", 12: "float8_e5m2"}
_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True, eq=False)
class HostArray:
    """`values` holds a type that NumPy lacks as unsigned integers of its size."""

    values: NDArray[Any]
    dtype: str

    def converted(self, dtype: str, like: np.dtype[Any]) -> NDArray[Any]:
        """Return the values in another array's type."""
        if dtype == self.dtype:
            return self.values
        values = self.values
        if self.dtype in FOREIGN:
            values = decode(values.ravel(), DTYPES[self.dtype]).reshape(values.shape)
        with np.errstate(all="ignore"):
            return encode(values, DTYPES[dtype]) if dtype in FOREIGN else values.astype(like)


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def to_host(value: Any, what: str) -> HostArray:
    """Return an array's values. Those of a NumPy array are not copied."""
    if not isinstance(value, np.ndarray) and is_array(value):
        return _from_dlpack(value, what) if hasattr(value, "__dlpack__") else _from_cuda(value, what)
    values = np.asarray(value)
    if values.dtype.name in FOREIGN:
        return HostArray(values.view(f"u{values.itemsize}"), values.dtype.name)
    if values.dtype.hasobject or values.dtype.kind in "SU":
        raise InputError(f"{what} holds {values.dtype} values, which a kernel cannot take. Use an array of numbers.")
    return HostArray(values.astype(values.dtype.newbyteorder("="), copy=False), values.dtype.name)


def _from_dlpack(value: Any, what: str) -> HostArray:
    capsule = (value.detach() if hasattr(value, "detach") else value).__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = _DLTensor.from_address(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
    if tensor.code not in _DLPACK_KINDS or tensor.lanes != 1 or tensor.device_type not in _DLPACK_HOST + _DLPACK_CUDA:
        raise InputError(f"{what} has an element type or device that cannot be read. Pass a NumPy array.")
    name = _DLPACK_KINDS[tensor.code].format(tensor.bits)
    dtype = np.dtype(f"u{tensor.bits // 8}" if name in FOREIGN else name)
    strides = [stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim]] if tensor.strides else None
    address, on_gpu = tensor.data + tensor.byte_offset, tensor.device_type in _DLPACK_CUDA
    return HostArray(_read(address, dtype, tensor.shape[: tensor.ndim], strides, on_gpu, what), name)


def _from_cuda(value: Any, what: str) -> HostArray:
    interface = value.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    return HostArray(
        _read(interface["data"][0], dtype, interface["shape"], interface.get("strides"), True, what), dtype.name
    )


def _read(
    address: int, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int] | None, on_gpu: bool, what: str
) -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = strides or [dtype.itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    if min(strides, default=0) < 0:
        raise InputError(f"{what} has a negative stride. Pass a contiguous copy.")
    region = Region(address, Layout("", 1, tuple(shape), tuple(strides)).nbytes + dtype.itemsize - 1)
    if on_gpu:
        from truetune.devices.cuda.memory import read_foreign

        data = read_foreign(region)
    else:
        data = bytes_of(region).copy()
    return np.ndarray(shape, dtype, data, strides=strides)


def like(model: Any, values: NDArray[Any]) -> Any:
    """Return values as an array of the same library, type and device as another."""
    if isinstance(model, np.ndarray):
        return values.astype(model.dtype)
    if hasattr(model, "new_tensor"):  # torch
        return model.new_tensor(values)
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().asarray(values, dtype=model.dtype)
    raise InputError(f"an array like {kind_of(model)} cannot be made.")


def layout_of(array: HostArray, what: str) -> Layout:
    """Return the layout that a kernel will see. Refuses an array with gaps, since a kernel gets only a pointer."""
    values = array.values
    dense = np.empty_like(values)
    moving = [axis for axis, extent in enumerate(values.shape) if extent > 1]
    if values.size and any(values.strides[axis] != dense.strides[axis] for axis in moving):
        raise InputError(f"{what} is a strided view, but a kernel gets only a pointer. Pass a contiguous copy.")
    strides = tuple(step // values.itemsize for step in dense.strides)
    return Layout(array.dtype, values.itemsize, values.shape, strides, 0, values.dtype if values.dtype.names else None)


def in_memory_order(values: NDArray[Any], like: NDArray[Any]) -> NDArray[np.uint8]:
    """Return a copy of the values as bytes, laid out as `like` is."""
    copy = np.empty_like(like)
    copy[...] = values
    data = copy.ravel("K").view(np.uint8)
    if like.dtype.names:
        clear_padding(data, like.dtype)
    return data
