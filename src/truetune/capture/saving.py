"""From a live call to a saved launch, and from that to a case and to the kernel's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import crc32

import numpy as np
import torch
import triton.language as tl

from truetune.capture.access import FOREIGN, Access
from truetune.capture.call import LiveCall, view
from truetune.capture.case import Stated, case_of, tolerance_of
from truetune.capture.lengths import longest_in, shorten
from truetune.capture.saved import DESCRIPTION, SavedLaunch, Storage, View
from truetune.capture.source import NotCapturable
from truetune.capture.tables import through_tables
from truetune.capture.tiles import Grid, Tile
from truetune.capture.values import holds_data, is_constant, remade, saved_values
from truetune.cases.inputs import Inputs
from truetune.cases.trees import Leaf, Tree
from truetune.core.arguments import Array, Case, Origin, Role, Scalar, Tolerance
from truetune.core.errors import InputError, kind_of
from truetune.core.memory import CHUNK, LARGE, Bytes
from truetune.core.workload import Workload
from truetune.devices.torch.memory import TorchMemory, as_tensor
from truetune.devices.torch.timer import synchronize
from truetune.verify.tolerance import ranges, tolerances, with_values

_LARGEST_POISONED = 256 << 20  # bytes. A larger output is taken for a cache, and so as in-out, to save copies


def save(call: LiveCall, access: Access, grid: Grid, tiles: Mapping[str, Tile], path: Path) -> SavedLaunch:
    """Write the values of a call that has yet to be launched, and return the rest."""
    access = through_tables(access, call)
    if FOREIGN in access.reads | access.writes:
        raise NotCapturable("it takes addresses as numbers")
    if not any(access.writes & span.members.keys() for span in call.spans):
        raise NotCapturable("it writes to no tensor, so nothing could be checked")
    if uncopied := call.uncopied():
        raise NotCapturable(f"{call.pointers[min(uncopied)][0]} is not in the device's own memory")
    case = case_of(call, access, Stated(), TorchMemory(call.device))
    storages, arrays = {}, dict[str, Any]()
    views = {each.name: View(each.within[0], each.layout) for each in case.arrays if each.within}
    arguments = {e.name: _encoded(e.name, e.value if isinstance(e, Scalar) else Leaf(e.name)) for e in case.arguments}
    for span, held in zip(call.spans, case.storages, strict=True):
        role = Role.IN_OUT if held.role is Role.OUT and span.live.size > _LARGEST_POISONED else held.role
        main = next(name for name, each in views.items() if each == View(span.name, held.layout))
        storages[span.name] = Storage(
            span.live.size, held.misalignment, role, main, role.is_input and is_constant(span)
        )
        if role.is_input:
            arrays |= {f"{span.name} {part}": values for part, values in saved_values(span).items()}
    with path.open("wb") as file:
        np.savez(file, **arrays)
    named = call.named()
    longest = {name: max(longest_in(named[e]) for e in tile.lengths) for name, tile in tiles.items() if tile.lengths}
    return SavedLaunch(arguments, grid, tiles, storages, views, longest, path.name, access.quantizes)


def was_blank(call: LiveCall, launch: SavedLaunch) -> bool:
    """Return whether a call that has now been launched had a warm-up's values: constants, or NaN."""
    inputs = [each for each in launch.storages.values() if each.role.is_input]
    data = [each for each in inputs if holds_data(launch.views[each.main].layout)]
    # A cache that is mostly unused looks constant, so if there are only large tensors the outputs decide.
    if all(each.is_constant for each in data) and any(each.size < LARGE for each in data):
        return True
    outputs = (span for span in call.spans if launch.storages[span.name].role.is_output)
    return any(each.is_constant for each in inputs) and all(map(is_constant, outputs))


def has_same_constants(call: LiveCall, launch: SavedLaunch) -> bool:
    """Return whether each input that was constant in an earlier launch is constant in this call too."""
    return all(is_constant(span) for span in call.spans if launch.storages[span.name].is_constant)


def _encoded(name: str, value: Any) -> Any:
    if isinstance(value, Tree):
        return _encoded(name, value.skeleton)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, torch.Size):
        return [_encoded(name, each) for each in value]
    if isinstance(value, Leaf):
        return {"tensor": value.name}
    if isinstance(value, torch.Tensor):
        return {"empty": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, tl.constexpr):
        return {"constexpr": _encoded(name, value.value)}
    if type(value) is tl.dtype:
        return {"dtype": value.name}
    raise NotCapturable(f"its argument {name} is {kind_of(value)}")


def arguments_of(launch: SavedLaunch, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Return the kernel's arguments and the launch options. `tensors` has each view."""

    def decoded(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(decoded, value))
            case {"tensor": name}:
                return tensors[name]
            case {"empty": name}:
                return tensors[next(iter(launch.views))].new_empty(0, dtype=getattr(torch, name))
            case {"constexpr": inner}:
                return tl.constexpr(decoded(inner))
            case {"dtype": name}:
                return tl.dtype(name)
        return value

    return {name: decoded(value) for name, value in launch.arguments.items()}


def case_from(launch: SavedLaunch, folder: Path, inputs: Inputs, workload: Workload, seed: int, device: Any) -> Case:
    """Make a saved launch's case. A `seed` other than 0 gives a further case, with more varied values.

    In that, the lengths in tensors are cut short and constant inputs get many values, since round lengths or a single
    value could hide a wrong config. If only a warm-up was captured, constant inputs get many values in the first case
    too.
    """
    is_varied = any(len(launch.sizes_to_try(name)) > 1 for name in launch.tiles)
    lengths = {name for tile in launch.tiles.values() for name in tile.lengths} if seed and is_varied else set()
    origin, held, views = Origin("torch", on_gpu=device.type != "cpu"), [], launch.views
    saved = _read_values(folder / launch.values, launch)
    for name, storage in launch.storages.items():
        values, layout = saved[name], views[storage.main].layout
        has_one_type = len({each.layout.dtype for each in views.values() if each.storage == name}) == 1
        if storage.is_constant and has_one_type and "sample" in values and (seed or launch.is_blank):
            values = {"sample": values["sample"]}
        region = remade(values, storage.size, storage.misalignment, device, seed + crc32(name.encode()))
        for each in sorted(lengths & views.keys()):
            if storage.role is Role.IN and views[each].storage == name:
                shorten(view(region, views[each].layout), seed)
        data: Bytes = region if origin.on_gpu else as_tensor(region).numpy()
        array = Array(name, storage.role, layout, data, origin=origin, partial=True)
        held.append(replace(array, shown=storage.main, misalignment=storage.misalignment))
    synchronize(device)
    arrays = [
        Array(name, launch.storages[each.storage].role, each.layout, None, origin=origin, within=(each.storage, 0))
        for name, each in views.items()
    ]
    return Case(
        workload,
        (*arrays, Scalar(DESCRIPTION, launch)),
        _tolerances(held, inputs.tolerance, launch.quantizes),
        inputs.compare and with_values(inputs.compare, {**workload.values, **launch.numbers}),
        inputs.hot,
        ranges=ranges(inputs.ranges, list(views)),
        storages=tuple(held),
    )


def _tolerances(storages: list[Array], setting: Any, quantizes: bool) -> dict[str, Tolerance]:
    outputs = [each for each in storages if each.role.is_output]
    given = tolerances(setting, {each.shown: each.layout.dtype for each in outputs})
    may_round = quantizes and setting != (0, 0)
    found = {each.name: given.get(each.shown) or tolerance_of(each.layout.dtype, may_round) for each in outputs}
    return {name: tolerance for name, tolerance in found.items() if tolerance}


def _read_values(path: Path, launch: SavedLaunch) -> dict[str, dict[str, Any]]:
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (OSError, ValueError, EOFError, BadZipFile, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Capture the program again.") from None
    found = {}
    for name, storage in launch.storages.items():
        found[name] = {e: arrays[f"{name} {e}"] for e in ("bytes", "chunks", "sample") if f"{name} {e}" in arrays}
        if storage.role.is_input and not _fits(found[name], storage.size):
            raise InputError(f"{path} does not hold the {storage.size:,} bytes of {name}. Capture the program again.")
    return found


def _fits(values: Mapping[str, Any], size: int) -> bool:
    """Return whether the arrays read from a file describe a storage of `size` bytes."""
    if any(each.ndim != 1 or each.dtype.kind not in "iu" for each in values.values()):
        return False
    if "bytes" not in values or values["bytes"].dtype != np.uint8 or not len(values.get("sample", [0])):
        return False
    if (chunks := values.get("chunks")) is None:
        return len(values["bytes"]) == size
    starts = chunks.astype(np.int64) * CHUNK
    is_inside = bool(((starts >= 0) & (starts < size)).all() and (np.diff(starts) > 0).all())
    return is_inside and len(values["bytes"]) == int(np.minimum(size - starts, CHUNK).sum())
