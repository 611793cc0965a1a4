"""An OpenCL device's memory, for the checker."""

import struct
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.dtypes import DTYPES, DType
from truetune.core.errors import InputError
from truetune.core.memory import Bytes, Change, Limit, Operand, Probe, Region, Sums, Tally, Test
from truetune.devices.host.memory import HostMemory, bytes_of, probe_moved
from truetune.devices.opencl.context import Context
from truetune.devices.opencl.driver import cl

_KERNELS = "scan", "digest_chunks", "copy_chunks", "rewrite", "add_moves"
_PROBES = 32  # in one download of tallies
_ITEMS, _GROUPS = 256, 1024  # at most
_WORD = struct.Struct("<Q").pack


class SharedMemory(HostMemory):
    """The host's memory, for a CPU whose driver works on it in place. Arrays can then lie beside unmapped pages."""

    alignment = 256

    def __init__(self, context: Context) -> None:
        self._context = context

    def argument(self, region: Region) -> Any:
        return self._context.over_host(region)

    def is_used_in_place(self) -> bool:
        """Return whether the driver writes straight to an array, even one with the least alignment that ours have."""
        region, queue = self.allocate(4096).part(64, 1000), self._context.queue
        cl.enqueue_fill_buffer(queue, self.argument(region), b"\1", 0, region.size).wait()
        return bool(bytes_of(region).all())


class OpenCLMemory:
    """OpenCL buffers. They have no visible addresses, so a region's `owner` is a buffer and its `address` an offset."""

    on_host = False

    def __init__(self, context: Context) -> None:
        self._context, self._queue, handle = context, context.queue, context.handle
        self.alignment: int = max(256, handle.mem_base_addr_align // 8)  # of an argument within its buffer
        self._real = "d" if "cl_khr_fp64" in handle.extensions else "f"
        self._items = min(_ITEMS, handle.max_work_group_size)
        try:
            program = context.compile(
                files(__package__).joinpath("kernels.cl").read_bytes(), [f"-DITEMS={self._items}"]
            )
        except cl.Error as error:
            raise InputError(
                f"the driver of {handle.name} cannot build the kernels that check outputs: {error}"
            ) from None
        self._kernels = {name: cl.Kernel(program, name) for name in _KERNELS}
        self._tally = np.dtype({"names": Tally._fields, "formats": ["u8", "u8", self._real], "itemsize": 24})
        self._tallies = self.allocate(_PROBES * _GROUPS * self._tally.itemsize)
        self._refuse_fast_math()

    def _refuse_fast_math(self) -> None:
        """Raise if a NaN passes the checks. It does if the environment makes the driver build them with fast math."""
        values = self.allocate(8)
        self.upload(values, np.array([np.nan, 1], np.float32))
        probe = Probe(Test.BEYOND, DTYPES["float32"], values.part(0, 4), values.part(4, 4), None, Limit(0.5))
        if not self.scan([probe])[0].count:
            raise InputError(
                "the OpenCL driver builds the checks with fast math, so they would accept a NaN. Take that option "
                "out of PYOPENCL_BUILD_OPTIONS or the driver's own variable, and put it in the kernel's flags."
            )

    def argument(self, region: Region) -> Any:
        """Return what a kernel is given for a region."""
        return region.owner.get_sub_region(region.address, max(region.size, 1))

    def room(self) -> int:
        """OpenCL does not tell how much is free, so this is what one buffer may take."""
        return int(self._context.handle.max_mem_alloc_size)

    def over(self, data: Bytes) -> Region | None:
        return data if isinstance(data, Region) else None

    def allocate(self, size: int) -> Region:
        return Region(0, size, cl.Buffer(self._context.context, cl.mem_flags.READ_WRITE, max(size, 1)))

    def allocate_at_edge(self, size: int, at_end: bool) -> Region | None:
        return None

    def fill(self, region: Region, byte: int) -> None:
        if region.size:
            pattern = bytes([byte]) * (1 if (region.address | region.size) % 4 else 4)
            cl.enqueue_fill_buffer(self._queue, region.owner, pattern, region.address, region.size)

    def copy(self, target: Region, source: Region) -> None:
        if target.size:
            offsets = {"src_offset": source.address, "dst_offset": target.address}
            cl.enqueue_copy(self._queue, target.owner, source.owner, byte_count=target.size, **offsets)

    def upload(self, target: Region, data: NDArray[Any]) -> None:
        if target.size:
            cl.enqueue_copy(self._queue, target.owner, data, dst_offset=target.address)

    def download(self, region: Region) -> NDArray[Any]:
        data = np.empty(region.size, np.uint8)
        if region.size:
            cl.enqueue_copy(self._queue, data, region.owner, src_offset=region.address)
        return data

    def scan(self, probes: Sequence[Probe]) -> list[Tally]:
        return [
            each for start in range(0, len(probes), _PROBES) for each in self._scan(probes[start : start + _PROBES])
        ]

    def _scan(self, probes: Sequence[Probe]) -> list[Tally]:
        starts = [0]
        for probe in probes:
            starts.append(starts[-1] + self._start_scan(probe, starts[-1]))
        found = self.download(self._tallies.part(0, starts[-1] * self._tally.itemsize)).view(self._tally)
        return [_joined(probe, found[start:end]) for probe, start, end in zip(probes, starts, starts[1:], strict=False)]

    def _start_scan(self, probe: Probe, first_tally: int) -> int:
        """Launch one probe, and return how many tallies it will write: one for each work-group."""
        dtype, (rtol, atol, moves, *scale) = probe.dtype, probe.limit
        operands: list[Operand] = [probe.region, probe.other, *(probe.same or (0, 0)), moves or 0]
        ones, count = 0x0101010101010101 >> (64 - 8 * dtype.size), probe.region.size // dtype.size
        words: list[int] = []
        for each in operands:  # as `Operand` in kernels.cl
            words += (each.address, 0, 1) if isinstance(each, Region) else (0, each * ones, 0)
        packed = struct.pack("<19Q", *words, count, bool(probe.same), probe.test, first_tally) + _packed_type(dtype)
        buffers = [each.owner if isinstance(each, Region) else None for each in operands]
        return self._run("scan", count, packed, self._reals(rtol, atol, *scale), *buffers, self._tallies.owner)

    def sum_errors(self, probe: Probe) -> Sums:
        """Sum on the host, which is slower, since the types that OpenCL has seldom need these sums."""

        def on_host(region: Region) -> Region:
            data = self.download(region)
            return Region(data.ctypes.data, data.nbytes, data)

        return HostMemory().sum_errors(probe_moved(probe, on_host))

    def digest_chunks(self, digests: Region, source: Region) -> None:
        self._run("digest_chunks", source.size // 4, *_placed(digests), *_placed(source), _WORD(source.size))

    def copy_chunks(self, parts: Region, whole: Region, chunks: Region, into_whole: bool) -> None:
        arguments = *_placed(parts), _WORD(parts.size), *_placed(whole), *_placed(chunks), _WORD(into_whole)
        self._run("copy_chunks", parts.size, *arguments)

    def rewrite(self, target: Region, source: Region, dtype: DType, change: Change) -> None:
        step, *reals, whole, seed = change
        count, available = target.size // dtype.size, source.size // dtype.size
        arrays = *_placed(target), _WORD(count), *_placed(source), _WORD(available)
        self._run("rewrite", count, *arrays, _packed_type(dtype), self._reals(*reals), *map(_WORD, (step, whole, seed)))

    def add_moves(self, moves: Region, got: Region, before: Region, dtype: DType, weight: float) -> None:
        count = got.size // dtype.size
        arrays = *_placed(moves), _WORD(count), *_placed(got), *_placed(before)
        self._run("add_moves", count, *arrays, _packed_type(dtype), self._reals(weight))

    def _reals(self, *values: float) -> bytes:
        with np.errstate(over="ignore"):
            return np.array(values, self._real).tobytes()

    def _run(self, name: str, elements: int, *arguments: Any) -> int:
        """Launch one of our kernels over this many elements, and return the number of work-groups."""
        groups, kernel = min(elements // (4 * self._items) + 1, _GROUPS), self._kernels[name]
        kernel.set_args(*arguments)
        cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * self._items,), (self._items,))
        return groups


def _placed(region: Region) -> tuple[Any, bytes]:
    return region.owner, _WORD(region.address)


def _packed_type(dtype: DType) -> bytes:
    return struct.pack(
        "<2i 4h", dtype.size, ord(dtype.kind), dtype.exponent, dtype.fraction, dtype.bias, dtype.specials
    )


def _joined(probe: Probe, parts: NDArray[Any]) -> Tally:
    count, values = int(parts["count"].sum()), parts["value"].astype(np.float64)
    value = values.sum() if probe.test is Test.SQUARES else values.max()
    return Tally(count, int(parts["first"].min()) if count else 0, float(value))


def memory_for(context: Context) -> SharedMemory | OpenCLMemory:
    shared = SharedMemory(context)
    return shared if context.is_cpu and shared.is_used_in_place() else OpenCLMemory(context)
