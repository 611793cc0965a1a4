"""Reading users' arrays, from NumPy, DLPack or the CUDA array interface, onto the host."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout, Origin
from truetune.core.dtypes import FOREIGN, PACKED, dtype_named
from truetune.core.errors import InputError, kind_of
from truetune.core.memory import Region
from truetune.devices.host.memory import bytes_of, host_bytes
from truetune.verify.records import clear_padding
from truetune.verify.values import bits_of, numbers_in

LIBRARIES = ("numpy", "torch", "cupy", "jax")  # whose arrays a Python function can take and return

_DLPACK_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_DLPACK_KINDS |= {7: "float8_e3m4", 8: "float8_e4m3", 9: "float8_e4m3b11fnuz", 10: "float8_e4m3fn"}
_DLPACK_KINDS |= {11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}
# DLPack's kinds of device. Pinned memory counts as the host's, and managed memory as the GPU's.
_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_ROCM = 1, 2, 10
_DLPACK_HOST, _DLPACK_GPU = (_DLPACK_CPU, 3, 11), (_DLPACK_CUDA, 13, _DLPACK_ROCM)
_CAPSULE_NAME = b"dltensor"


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


class _DLManagedTensor(_DLTensor):
    _fields_ = (("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class HostArray:
    """`values` holds a type that NumPy lacks as unsigned integers of its size."""

    values: NDArray[Any]
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def converted(self, dtype: str, like: np.dtype[Any] | str) -> NDArray[Any]:
        """Return the values in another array's type."""
        if dtype == self.dtype:
            return self.values
        if {self.dtype, dtype} & PACKED.keys() and dtype_named(self.dtype) != dtype_named(dtype):
            raise InputError(
                f"the reference gives {self.dtype} for an output of type {dtype}, and packed values cannot be "
                "converted. Have it return the output's type."
            )
        values = self.values
        if self.dtype in FOREIGN:
            values = numbers_in(values.ravel(), self.dtype).reshape(values.shape)
        with np.errstate(all="ignore"):
            return bits_of(values, dtype) if dtype in FOREIGN else values.astype(like)


def is_array(value: Any) -> bool:
    # From NumPy 2.6 on, a scalar has `__dlpack__` too. A class, such as np.float32, has whatever its instances have.
    if isinstance(value, np.generic | type):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def to_host(value: Any, what: str) -> HostArray:
    """Return an array's values. Those of a NumPy array are not copied."""
    if not isinstance(value, np.ndarray) and is_array(value) and not is_packed_by_jax(value):
        return _from_dlpack(value, what) if hasattr(value, "__dlpack__") else _from_cuda(value, what)
    values = np.asarray(value)
    if values.dtype.name in FOREIGN:
        return HostArray(values.view(f"u{values.itemsize}"), values.dtype.name)
    if values.dtype.hasobject or values.dtype.kind in "SU":
        raise InputError(f"{what} holds {values.dtype} values, which a kernel cannot take. Use an array of numbers.")
    return HostArray(values.astype(values.dtype.newbyteorder("="), copy=False), values.dtype.name)


def is_packed_by_jax(value: Any) -> bool:
    """Return whether an array is JAX's, with elements of less than a byte. Those can only be copied, through NumPy."""
    return library_of(value) == "jax" and not fits_dlpack(value.dtype.name)


def fits_dlpack(dtype: str) -> bool:
    return dtype not in FOREIGN or dtype == "bfloat16" or dtype in _DLPACK_KINDS.values()


def why_unreadable(value: Any) -> str | None:
    """Return what kind of tensor this is and what to do about it, unless it is plain elements in memory."""
    if library_of(value) != "torch":
        return None
    if value.is_nested:
        return "a nested tensor. Use its values and offsets, or a padded tensor"
    if value.is_quantized:
        return "a quantized tensor. Use its int_repr() and its scales, or dequantize() it"
    if value.is_meta:
        return "a tensor on the meta device, which has no values. Make it on the CPU or a GPU"
    if value.is_mkldnn:
        return "a tensor in oneDNN's own layout. Use its to_dense()"
    if value.layout != sys.modules["torch"].strided:
        return "a sparse tensor. Use its indices and values, or its to_dense()"
    return None


def torch_bits(itemsize: int) -> str:
    """Return the integer type that stands in for a type that NumPy lacks. torch cannot copy or export all of those."""
    return "uint8" if itemsize == 1 else f"int{8 * itemsize}"


def memory_of(value: Any, what: str, dense: bool = False) -> tuple[Region, Layout, bool]:
    """Return the memory of an array that has DLPack, its layout, and whether it is on a GPU.

    A tensor is copied if torch has put off negating or conjugating it, or if it must be `dense`: in row-major order.
    """
    if library_of(value) != "torch":
        return exported((value.detach() if hasattr(value, "detach") else value).__dlpack__(), what)
    if reason := why_unreadable(value):
        raise InputError(f"{what} is {reason}.")
    torch, dtype = sys.modules["torch"], _torch_type(value)
    tensor = torch.Tensor.detach(value).resolve_conj().resolve_neg()
    if dtype in FOREIGN:
        tensor = tensor.view(getattr(torch, torch_bits(tensor.itemsize)))
    region, layout, on_gpu = exported((tensor.contiguous() if dense else tensor).__dlpack__(), what)
    return region, replace(layout, dtype=dtype), on_gpu


def _torch_type(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def gpus_go_through_torch() -> bool:
    """Return whether GPU memory is handled by torch rather than by our CUDA code: on ROCm, or if the user asks."""
    return _is_rocm() or os.environ.get("TRUETUNE_TIMER") == "events"


def _is_rocm() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].version.hip is not None


def exported(capsule: Any, what: str) -> tuple[Region, Layout, bool]:
    """Return the memory behind a DLPack capsule, its layout, and whether it is on a GPU."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = _DLTensor.from_address(pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _CAPSULE_NAME))
    is_whole_bytes = tensor.code in _DLPACK_KINDS and tensor.lanes == 1 and not tensor.bits % 8
    if tensor.device_type == _DLPACK_ROCM and not _is_rocm():
        raise InputError(f"{what} is on an AMD GPU, which truetune reaches through torch. Import torch's ROCm build.")
    if not is_whole_bytes or tensor.device_type not in _DLPACK_HOST + _DLPACK_GPU:
        raise InputError(f"{what} has an element type or device that cannot be read. Pass a NumPy array.")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    layout = Layout(_DLPACK_KINDS[tensor.code].format(tensor.bits), tensor.bits // 8, shape, strides)
    region, on_gpu = Region(tensor.data + tensor.byte_offset, layout.nbytes, capsule), tensor.device_type in _DLPACK_GPU
    if on_gpu and gpus_go_through_torch():
        region = _as_torchs(region, tensor.device_id)
    return region, layout, on_gpu


def _as_torchs(region: Region, gpu: int) -> Region:
    """Return the same memory, owned by a torch tensor of its bytes, as `TorchMemory` needs."""
    torch = import_module("torch")
    if not region.size:
        return Region(0, 0, torch.empty(0, dtype=torch.uint8))
    owner = torch.from_dlpack(Lent(region, Layout("uint8", 1, (region.size,), (1,)), gpu))
    owner.lender = region.owner  # which keeps the memory alive
    return region._replace(owner=owner)


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Lent:
    """Our memory, offered through DLPack. `gpu` is a device's index, or None for the host. It owns nothing."""

    def __init__(self, region: Region, layout: Layout, gpu: int | None) -> None:
        self._address, self._layout = region.address, layout
        kind_of_gpu = _DLPACK_ROCM if _is_rocm() else _DLPACK_CUDA
        self._device = (_DLPACK_CPU, 0) if gpu is None else (kind_of_gpu, gpu)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **ignored: Any) -> Any:
        described = _described(self._address, self._layout, self._device)
        return _new_capsule(ctypes.addressof(described), _CAPSULE_NAME, None)


@functools.cache  # never freed, since the library that borrows the memory reads this again when it lets go
def _described(address: int, layout: Layout, device: tuple[int, int]) -> _DLManagedTensor:
    bits, numbers = 8 * layout.itemsize, ctypes.c_int64 * len(layout.shape)
    code = next(code for code, name in _DLPACK_KINDS.items() if name.format(bits) == layout.dtype)
    shape, strides = numbers(*layout.shape), numbers(*layout.strides)
    harmless = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p)  # JAX calls the deleter even if it is null
    return _DLManagedTensor(address, *device, len(layout.shape), code, bits, 1, shape, strides, 0, None, harmless)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def library_of(value: Any) -> str:
    """Return the package of an array's class, or of the class that a user's own derives from."""
    packages = [each.__module__.partition(".")[0].removesuffix("lib") for each in type(value).__mro__]
    return next((each for each in packages if each in LIBRARIES), packages[0])


def origin_of(value: Any) -> Origin:
    if library_of(value) == "torch":  # DLPack has no number for some of its devices
        return Origin("torch", value.is_cuda, value.requires_grad)
    on_gpu = not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] in _DLPACK_GPU
    return Origin(library_of(value), on_gpu, bool(getattr(value, "requires_grad", False)))


def _on_its_device(value: Any) -> Any:
    """Make an array's GPU the current one, since torch and CuPy export from no other."""
    if library_of(value) == "torch" and value.is_cuda:
        return sys.modules["torch"].cuda.device(value.device)
    return value.device if library_of(value) == "cupy" else nullcontext()


def _from_dlpack(value: Any, what: str) -> HostArray:
    with _on_its_device(value):
        region, layout, on_gpu = memory_of(value, what)
    dtype = np.dtype(f"u{layout.itemsize}" if layout.dtype in FOREIGN else layout.dtype)
    strides = [stride * layout.itemsize for stride in layout.strides]
    return HostArray(_read(region, dtype, layout.shape, strides, on_gpu, what), layout.dtype)


def _from_cuda(value: Any, what: str) -> HostArray:
    interface = value.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    start = Region(interface["data"][0], 0)
    return HostArray(_read(start, dtype, interface["shape"], interface.get("strides"), True, what), dtype.name)


def _read(
    start: Region, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int] | None, on_gpu: bool, what: str
) -> NDArray[Any]:
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = strides or [dtype.itemsize * stride for stride in row_major(shape)]
    if min(strides, default=0) < 0:
        raise InputError(f"{what} has a negative stride. Pass a contiguous copy.")
    region = start._replace(size=Layout("", 1, tuple(shape), tuple(strides)).nbytes + dtype.itemsize - 1)
    return np.ndarray(shape, dtype, copied_bytes(region, on_gpu), strides=strides)


def copied_bytes(region: Region, on_gpu: bool) -> NDArray[np.uint8]:
    if not (on_gpu and region.size):
        return bytes_of(region).copy()
    if gpus_go_through_torch() and library_of(region.owner) == "torch":
        from truetune.devices.torch.memory import as_tensor

        values: NDArray[np.uint8] = as_tensor(region).to("cpu", copy=True).numpy()
        return values
    from truetune.devices.cuda.memory import read_foreign

    return read_foreign(region)


def like(model: Any, values: NDArray[Any]) -> Any:
    """Return values as an array of the same library, type and device as another."""
    if isinstance(model, np.ndarray):
        return values.astype(model.dtype)
    if library_of(model) == "torch" and (dtype := _torch_type(model)) in FOREIGN:
        bits = bits_of(values, dtype).view(torch_bits(model.itemsize))
        tensor = sys.modules["torch"].tensor(bits, device=model.device)
        return tensor.view(model.dtype).requires_grad_(model.requires_grad)
    if hasattr(model, "new_tensor"):  # torch
        return model.new_tensor(values, requires_grad=model.requires_grad)
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().asarray(values, dtype=model.dtype)
    if library_of(model) == "cupy":
        return sys.modules["cupy"].asarray(values, dtype=model.dtype)
    raise InputError(f"an array like {kind_of(model)} cannot be made.")


def has_gaps(values: NDArray[Any]) -> bool:
    """Return whether an array's elements leave out some memory, share some, or run backwards."""
    dense = np.empty_like(values)
    moving = [axis for axis, extent in enumerate(values.shape) if extent > 1]
    return bool(values.size) and any(values.strides[axis] != dense.strides[axis] for axis in moving)


def strided_view(what: str) -> InputError:
    return InputError(f"{what} is a strided view, but a kernel gets only a pointer. Pass a contiguous copy.")


def layout_of(array: HostArray, what: str, allow_gaps: bool = False) -> Layout:
    """Return the layout that a kernel will see. One that gets only a pointer cannot take an array with gaps."""
    values, strides = array.values, np.empty_like(array.values).strides
    if has_gaps(values):
        if not allow_gaps:
            raise strided_view(what)
        if any(step < 0 or step % values.itemsize for step in values.strides):
            raise InputError(f"{what} has a stride that is negative or splits an element. Pass a contiguous copy.")
        strides = values.strides
    counted = tuple(step // values.itemsize for step in strides)
    return Layout(array.dtype, values.itemsize, values.shape, counted, 0, values.dtype if values.dtype.names else None)


def in_memory_order(values: NDArray[Any], like: NDArray[Any]) -> NDArray[np.uint8]:
    """Return a copy of the values as bytes, laid out as `like` is. Its gaps hold zeros."""
    if has_gaps(like):
        data = host_bytes(Layout("", 1, like.shape, like.strides).nbytes + like.itemsize - 1)
        data.fill(0)
        np.ndarray(like.shape, like.dtype, data, strides=like.strides)[...] = values
        return data
    data = host_bytes(like.nbytes)
    np.ndarray(like.shape, like.dtype, data, strides=np.empty_like(like).strides)[...] = values
    if like.dtype.names:
        clear_padding(data, like.dtype)
    return data
