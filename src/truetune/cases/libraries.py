"""Passing arrays to and from NumPy, torch, CuPy and JAX without copying them."""

import ctypes
import functools
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from truetune.cases.arrays import (
    LIBRARIES,
    Lent,
    copied_bytes,
    fits_dlpack,
    gpus_go_through_torch,
    is_packed_by_jax,
    library_of,
    memory_of,
    row_major,
    torch_bits,
    why_unreadable,
)
from truetune.cases.on_gpu import gpu_memory
from truetune.core.arguments import Layout, Origin
from truetune.core.dtypes import FOREIGN
from truetune.core.errors import kind_of
from truetune.core.memory import LARGE, Region
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.host.memory import bytes_of
from truetune.verify.values import numpy_type

_SPARE_BLOCKS = 3  # free blocks that are poisoned for each output, since an allocator may hand out any of them
MAX_REPEATS = 2**30  # of elements in a broadcast view, whose copy would take gigabytes that no array holds
_M_PERTURB = -6  # from malloc.h
_DEFAULT_STREAM = 1  # as DLPack numbers it


class Returned(NamedTuple):
    """An array that a function returned, in row-major order."""

    region: Region
    layout: Layout
    on_gpu: bool
    library: str
    is_pythons: bool = False  # a float of Python's, which is a double whatever it was computed in


def lend(region: Region, layout: Layout, origin: Origin, gpu: int | None) -> Any:
    """Return an array of the user's kind that lies in our memory."""
    if origin.library == "numpy":
        return _numpy_over(bytes_of(region), layout)
    if origin.library == "torch":  # a new tensor each time, so that a call can leave nothing on it for the next
        return _tensor_at(region.address, layout, gpu).data.requires_grad_(origin.requires_grad)
    if origin.library == "jax" and not fits_dlpack(layout.dtype):  # a copy will do, since JAX never writes in place
        jax = import_module("jax")
        device = jax.devices("cpu")[0] if gpu is None else jax.devices("gpu")[gpu]
        return jax.device_put(_numpy_over(copied_bytes(region, gpu is not None), layout), device).block_until_ready()
    library = import_module("jax.dlpack" if origin.library == "jax" else origin.library)
    return library.from_dlpack(Lent(region, layout, gpu))


def lend_once_written(region: Region, layout: Layout, origin: Origin, gpu: int | None) -> Any:
    """Like `lend`, but first wait for our writes on a GPU, since JAX reads on a stream of its own."""
    if gpu is not None:
        gpu_memory(gpu).wait()
    return lend(region, layout, origin, gpu)


def _numpy_over(data: Any, layout: Layout) -> Any:
    strides = [stride * layout.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.record or numpy_type(layout.dtype), data, strides=strides)


@functools.lru_cache(maxsize=256)
def _tensor_at(address: int, layout: Layout, gpu: int | None) -> Any:
    torch = import_module("torch")
    lent = replace(layout, dtype=torch_bits(layout.itemsize)) if layout.dtype in FOREIGN else layout
    return torch.from_dlpack(Lent(Region(address, layout.nbytes), lent, gpu)).view(getattr(torch, layout.dtype))


def wait_until_queued(value: Any, gpu: int | None) -> bool:
    """Return whether a value is a JAX array and, if so, wait for the work that JAX has handed to its own thread.

    On a GPU, the default stream does the waiting instead.
    """
    if not (library_of(value) == "jax" and _is_plain(value, "jax")):
        return False
    on_gpu = gpu is not None and value.__dlpack_device__()[0] != 1
    if on_gpu and not is_packed_by_jax(value):
        value.__dlpack__(stream=_DEFAULT_STREAM)
    else:
        value.block_until_ready()
    return True


def take(value: Any, name: str, most_elements: float = math.inf) -> Returned:
    """Return the memory of an array that a function returned. A subclass is refused, as it could defer its work.

    A view is copied, and a broadcast view may be far larger than its memory, so the size is checked first.
    """
    library = "numpy" if type(value) in (int, float, bool, complex) else library_of(value)
    if not _is_plain(value, library):
        raise CandidateError(Failure(Status.WRONG, f"it returns {name} as {kind_of(value)}, not as a plain array."))
    if reason := why_unreadable(value):
        raise CandidateError(Failure(Status.WRONG, f"it returns {name} as {reason}."))
    shape = getattr(value, "shape", ())
    if math.prod(shape) > most_elements or _repeats(value, library) > MAX_REPEATS:
        detail = f"it returns {name} with shape {list(shape)}, which is larger than any output that is expected."
        raise CandidateError(Failure(Status.WRONG, detail))
    if library == "numpy" or is_packed_by_jax(value):
        dense = np.asarray(value, order="C")
        record = dense.dtype if dense.dtype.names else None
        layout = Layout(dense.dtype.name, dense.itemsize, dense.shape, row_major(dense.shape), 0, record)
        return Returned(Region(dense.ctypes.data, dense.nbytes, dense), layout, False, library, type(value) is float)
    if library == "cupy":
        value = sys.modules["cupy"].asarray(value, order="C")
    region, layout, on_gpu = memory_of(value, name, dense=True)
    return Returned(region, replace(layout, strides=row_major(layout.shape)), on_gpu, library)


def _repeats(value: Any, library: str) -> int:
    """Return how many more elements a view has than the memory that it spans could hold."""
    if library == "jax" or not getattr(value, "shape", ()) or 0 in value.shape:
        return 0
    strides = value.stride() if library == "torch" else [each // max(value.itemsize, 1) for each in value.strides]
    spanned = 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(value.shape, strides, strict=True))
    return int(math.prod(value.shape) - spanned)


def _is_plain(value: Any, library: str) -> bool:
    module = sys.modules.get(library)
    if module is None or library not in LIBRARIES:
        return False
    if library == "numpy":
        return (type(value) is np.ndarray or np.isscalar(value)) and np.asarray(value).dtype.kind not in "OSU"
    if library == "torch":
        return type(value) in (module.Tensor, module.nn.Parameter)
    return type(value) is module.ndarray if library == "cupy" else type(value).__module__.startswith("jaxlib")


def poisoned_blocks(output: Returned, poison: int) -> list[Any]:
    """Fill with poison some of the free blocks that a library's allocator could give to an array like this one."""
    size, count = output.layout.nbytes, _SPARE_BLOCKS
    if size >= LARGE and output.on_gpu and output.library != "jax":
        count = min(count, _cached_bytes() // size)
    elif size >= LARGE:  # the host's allocator gives such blocks back to the system, and JAX has no `empty`
        count = 0
    return [_poisoned(size, output.library, output.on_gpu, poison) for _ in range(count)]


def _cached_bytes() -> int:
    if gpus_go_through_torch():  # CUDA's bindings may be missing
        allocator = sys.modules["torch"].cuda
        return int(allocator.memory_reserved() - allocator.memory_allocated())
    from truetune.devices.cuda.allocators import cached_bytes

    return cached_bytes()


@contextmanager
def poisoned_heap(poison: int) -> Iterator[None]:
    """Inside the block, glibc's `malloc` fills what it gives out. It skips small blocks that were freed lately."""
    if (mallopt := _mallopt()) is None:
        yield
        return
    mallopt(_M_PERTURB, 0x100 | poison ^ 0xFF)  # it fills with the complement of the low byte, and 0 turns it off
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)


@functools.cache
def _mallopt() -> Any:
    return getattr(ctypes.CDLL(None), "mallopt", None)


def _poisoned(size: int, library: str, on_gpu: bool, poison: int) -> Any:
    if library == "torch":
        torch = sys.modules["torch"]
        return torch.full((size,), poison, dtype=torch.uint8, device="cuda" if on_gpu else "cpu")
    array = import_module("jax.numpy" if library == "jax" else library).full(size, poison, np.uint8)
    return array.block_until_ready() if library == "jax" else array
