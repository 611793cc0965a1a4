"""Users' arrays that stay on the GPU where they were made."""

import functools
import math
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from truetune.cases.arrays import (
    LIBRARIES,
    gpus_go_through_torch,
    is_array,
    is_packed_by_jax,
    library_of,
    memory_of,
    origin_of,
)
from truetune.core.arguments import Array, Case, Layout
from truetune.core.dtypes import FOREIGN
from truetune.core.memory import Bytes, Parts, Region

if TYPE_CHECKING:
    from truetune.devices.cuda.memory import CudaMemory


@dataclass(frozen=True, eq=False)
class GpuArray:
    value: Any  # the user's own
    region: Region
    layout: Layout
    gpu: int

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def has_gaps(self) -> bool:
        """Whether its elements leave out some memory, or share some."""
        step = 1
        for stride, extent in sorted(zip(self.layout.strides, self.shape, strict=True)):
            if extent > 1 and stride != step:
                return True
            step *= extent
        return False

    def cast(self, dtype: str) -> "GpuArray | None":
        """Return the values in another type, if their library converts them as the host would."""
        if dtype == self.dtype:
            return self
        if any(name in FOREIGN and name != "bfloat16" for name in (dtype, self.dtype)):
            return None
        library = library_of(self.value)
        cast = self.value.to(getattr(sys.modules["torch"], dtype)) if library == "torch" else self.value.astype(dtype)
        found = on_gpu(cast, "a converted array", self.gpu)
        return found if found and found.dtype == dtype else None


def on_gpu(value: Any, what: str, gpu: int | None) -> GpuArray | None:
    """Return an array where it lies, if that is on this GPU and it can be used there."""
    if gpu is None or not is_array(value) or library_of(value) not in LIBRARIES or not origin_of(value).on_gpu:
        return None
    if gpus_go_through_torch() or is_packed_by_jax(value) or not math.prod(value.shape) or _device_of(value) != gpu:
        return None
    region, layout, _ = memory_of(value, what)
    if min(layout.strides, default=0) < 0:
        return None
    from truetune.devices.cuda.driver import cu, ok

    gpu_memory(gpu)
    ok(cu.cuCtxSynchronize())
    return GpuArray(value, region._replace(owner=(region.owner, value)), layout, gpu)


def _device_of(value: Any) -> int:
    return int(value.device.index if library_of(value) == "torch" else value.__dlpack_device__()[1])


@functools.cache
def gpu_memory(gpu: int) -> "CudaMemory":
    from truetune.devices.cuda.context import gpu_for
    from truetune.devices.cuda.devices import describe
    from truetune.devices.cuda.driver import cu, ok
    from truetune.devices.cuda.memory import CudaMemory

    ok(cu.cuInit(0))
    return CudaMemory(gpu_for(describe(gpu)), cu.CUstream(0))


def gpu_memory_of(region: Region) -> "CudaMemory":
    from truetune.devices.cuda.memory import gpu_of

    return gpu_memory(gpu_of(region))


def usable_on(case: Case, gpu: int | None) -> Case:
    """Return a case with all its bytes on this GPU or on the host. Those on another GPU are copied to the host."""

    def moved(data: Bytes) -> Bytes:
        if not isinstance(data, Region):
            return data
        from truetune.devices.cuda.memory import gpu_of, read_foreign

        return data if gpu_of(data) == gpu else read_foreign(data)

    def usable(array: Array) -> Array:
        if array.borrowed:
            return array
        data, right = array.data, array.expected
        if right is not None:
            right = Parts(right.chunks, moved(right.data)) if isinstance(right, Parts) else moved(right)
        return replace(array, data=None if data is None else moved(data), expected=right)

    return case.changed(usable)
