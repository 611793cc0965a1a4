"""Saving the bytes of a launch's tensors, and making them again.

A config is compared with the program's own setting on the same values. So a large tensor of data need not keep its true
ones, and is filled from a sample of them. Indices and lengths are kept as they are.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from truetune.capture.call import Span
from truetune.capture.source import NotCapturable
from truetune.core.arguments import Layout
from truetune.core.dtypes import dtype_named
from truetune.core.memory import CHUNK, LARGE, Region
from truetune.devices.torch.memory import TorchMemory, allocate, as_tensor
from truetune.verify.chunks import Selection, copy_of

_SAMPLED = 1 << 14  # elements
_MOST_KEPT = 256 << 20  # bytes of indices in one large storage, not counting the chunks that hold only zeros
_PERIOD = 1_048_583  # elements after which a filled tensor repeats. It is prime, so that no stride meets equal rows
_OUTLIER = 1000  # times the median. Larger values stay out of a sample, as unwritten memory may hold anything
_AT_ONCE = 1 << 14  # chunks that are searched for nonzero bytes in one step


def _bits(data: Any, itemsize: int) -> Any:
    """Return bytes as integers of some width, on which torch has every operation."""
    return data[: len(data) // itemsize * itemsize].view(getattr(torch, f"int{8 * itemsize}"))


def _sample(span: Span, layout: Layout) -> Any:
    """Return the bits of elements from all over a tensor, on the host."""
    elements = _bits(as_tensor(span.live)[: layout.nbytes], layout.itemsize)[layout.offset :]
    return elements[:: len(elements) // _SAMPLED | 1].to("cpu", copy=True)


def is_constant(span: Span) -> bool:
    """Return whether each tensor in a span has several elements, which to judge by a sample are all the same."""
    samples = (_sample(span, layout) for layout in span.members.values())
    return all(len(each) > 1 and bool((each == each[0]).all()) for each in samples)


def holds_data(layout: Layout) -> bool:
    """Return whether a tensor's type is one for data, rather than for indices."""
    return dtype_named(layout.dtype).kind == "f" or layout.itemsize == 1


def saved_values(span: Span) -> dict[str, Any]:
    """Return the arrays from which `remade` makes a span again."""
    largest = max(span.members.values(), key=_extent)
    saved = {"sample": _stand_ins(span, largest).numpy()} if holds_data(largest) else {}
    if span.live.size < LARGE:
        return saved | {"bytes": as_tensor(span.live).to("cpu", copy=True).numpy()}
    exact = [each for each in span.members.values() if _extent(each) < LARGE or not holds_data(each)]
    chunks = np.zeros(0, np.int64)
    for each in exact:
        chunks = np.union1d(chunks, np.arange(each.offset * each.itemsize // CHUNK, -(-each.nbytes // CHUNK)))
    if not saved:
        chunks = _nonzero_chunks(as_tensor(span.live))
    if len(chunks) * CHUNK > _MOST_KEPT:
        raise NotCapturable(f"{span.name} holds over {_MOST_KEPT >> 20} MiB of integers, which may be indices")
    memory = TorchMemory(span.live.owner.device)
    kept = memory.download(Selection(memory, chunks, span.live.size).gather(span.live))
    return saved | {"chunks": chunks, "bytes": kept}


def _extent(layout: Layout) -> int:
    return layout.nbytes - layout.offset * layout.itemsize


def _nonzero_chunks(data: Any) -> Any:
    whole = len(data) // CHUNK
    rows = data[: whole * CHUNK].view(whole, CHUNK)
    used = [*(each.amax(1) for each in rows.split(_AT_ONCE)), data[whole * CHUNK :].any()[None]]
    return np.flatnonzero(torch.cat(used).cpu().numpy())


def _stand_ins(span: Span, layout: Layout) -> Any:
    """Return the bits of a sample to fill a tensor from. A constant tensor gets similar but varied values."""
    bits, dtype = _sample(span, layout), getattr(torch, layout.dtype)
    generator = torch.Generator("cpu").manual_seed(0)
    if dtype is torch.int8 and bool((bits == bits[0]).all()):
        return torch.randint(-127, 128, (_SAMPLED,), generator=generator, dtype=dtype, device="cpu")
    if dtype_named(layout.dtype).kind != "f" or not dtype.is_floating_point:
        return bits
    sizes = bits.view(dtype).double().abs()
    is_usable = sizes.isfinite() & (sizes > 0)
    if is_usable.any():
        bits = bits[is_usable & (sizes <= _OUTLIER * sizes[is_usable].median())]
        if not (bits == bits[0]).all():
            return bits
        values = bits[:1].view(dtype).double() * (1 - torch.rand(_SAMPLED, generator=generator, device="cpu") / 2)
    else:
        values = torch.randn(_SAMPLED, generator=generator, device="cpu")
    return values.to(dtype).view(bits.dtype)


def remade(saved: Mapping[str, Any], size: int, misalignment: int, device: Any, seed: int) -> Region:
    """Return memory that holds the saved bytes. Around them, it has values drawn from the sample, or else zeros."""
    try:
        region, memory = allocate(misalignment + size, device).part(misalignment, size), TorchMemory(device)
    except RuntimeError as error:  # which is all that torch raises on the host
        raise MemoryError(f"there is no room for a captured tensor of {size:,} bytes.") from error
    if "bytes" in saved and "chunks" not in saved:
        memory.upload(region, saved["bytes"])
        return region
    memory.fill(region, 0)
    if "sample" in saved:
        _fill(_bits(as_tensor(region), saved["sample"].itemsize), saved["sample"], seed)
    if len(saved.get("chunks", ())):
        Selection(memory, saved["chunks"], size).scatter(region, copy_of(memory, saved["bytes"]))
    return region


def _fill(elements: Any, sample: Any, seed: int) -> None:
    drawn = np.random.default_rng(seed).choice(sample, min(_PERIOD, len(elements)))
    period = torch.from_numpy(drawn).to(elements.device)
    whole = len(elements) // len(period) * len(period)
    elements[:whole].view(-1, len(period)).copy_(period)
    elements[whole:] = period[: len(elements) - whole]
