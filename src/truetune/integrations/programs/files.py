"""The JSON files of a capture: the folder's index, and each job's launches."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from truetune.capture.saved import SavedLaunch, Storage, View
from truetune.capture.tiles import Tile
from truetune.core.arguments import Layout, Role
from truetune.core.dtypes import is_known
from truetune.core.errors import InputError, placed
from truetune.formats.files import brief, member, read_json
from truetune.keys.digest import digest

INDEX, LAUNCHES, KERNEL, JOB = "capture.json", "launches.json", "kernel.py", "job.py"
HEADER = {"format": "truetune-capture", "version": 1}
_ROLES = {each.value: each for each in (Role.IN, Role.OUT, Role.IN_OUT, Role.SCRATCH)}
_DEEPEST = 16  # nesting of an argument
_AGAIN = "Capture the program again."


class Entry(NamedTuple):
    """A job in the index. `shares` has, for each of its calls, that kind's part of the device's time."""

    folder: str
    shares: Mapping[str, float]
    digest: str  # of its files as they were written


@dataclass(frozen=True)
class LaunchesFile:
    name: str
    function: str  # the kernel's name in its file
    calls: Mapping[str, list[SavedLaunch]]  # by name. The first of each is timed, and any other is checked


def launch_json(launch: SavedLaunch) -> dict[str, Any]:
    return vars(launch) | {
        "tiles": {name: each._asdict() for name, each in launch.tiles.items()},
        "storages": {name: each._asdict() for name, each in launch.storages.items()},
        "views": {name: {"storage": each.storage, **vars(each.layout)} for name, each in launch.views.items()},
    }


def sealed(launch: Mapping[str, Any], call: str) -> dict[str, Any]:
    """Add a hash to a launch's JSON, so that an edit is noticed. Its pick would serve a call that was never checked."""
    rest = {name: value for name, value in launch.items() if name != "seal"}
    return rest | {"seal": digest(call, json.dumps(rest, sort_keys=True))}


def read_index(folder: Path) -> list[Entry]:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} has no {INDEX}, so it is not a capture. Give a job file, or run truetune capture.")
    with placed(folder / INDEX):
        jobs = member(_document(folder / INDEX), "jobs", list, "the file")
        return [_entry(each, f"job {number}") for number, each in enumerate(jobs, 1)]


def _entry(job: Any, place: str) -> Entry:
    shares = member(job, "shares", dict, place)
    if not all(type(each) in (int, float) and 0 <= each <= 1 for each in shares.values()):
        raise InputError(f"the shares of {place} must be numbers from 0 to 1. {_AGAIN}")
    return Entry(_file_name(job, "folder", place), shares, member(job, "digest", str, place))


def read_launches(path: Path) -> LaunchesFile:
    with placed(path):
        document = _document(path)
        calls = member(document, "calls", dict, "the file")
        found = {call: [launch_from(each, call) for each in member(calls, call, list, "calls")] for call in calls}
        if not (found and all(found.values())):
            raise InputError(f"it must have a call, and a launch for each. {_AGAIN}")
        for call, launches in calls.items():
            if any(each.get("seal") != sealed(each, call)["seal"] for each in launches):
                raise InputError(f"a launch of {call} has been edited, so it is no longer the program's. {_AGAIN}")
        name, function = member(document, "name", str, "the file"), member(document, "function", str, "the file")
        return LaunchesFile(name, function, found)


def _document(path: Path) -> dict[str, Any]:
    document, _ = read_json(path)
    if document.get("format") != HEADER["format"]:
        raise InputError("it is not a file that truetune capture wrote. Check the path.")
    if (version := document.get("version")) != HEADER["version"]:
        raise InputError(
            f"its version is {brief(version)}, not {HEADER['version']}. Upgrade truetune, or capture again."
        )
    return document


def launch_from(found: Any, call: str) -> SavedLaunch:
    """Return a launch from its JSON. Whatever that holds, its views stay inside their storages."""
    place = f"a launch of {call}"

    def parts(name: str) -> list[tuple[str, Any, str]]:
        return [(key, each, f"{key} in {place}") for key, each in member(found, name, dict, place).items()]

    storages = {name: _storage(each, where) for name, each, where in parts("storages")}
    views = {name: _view(each, where, storages) for name, each, where in parts("views")}
    has_view = (each.main in views and views[each.main].storage == name for name, each in storages.items())
    if not (views and all(has_view)):
        raise InputError(f"{place} has a storage without its view, or no view at all. {_AGAIN}")
    for _, each, where in parts("arguments"):
        _check_argument(each, where, views)
    grid = _sizes(found, "grid", place, least=1)
    if len(grid) != 3:
        raise InputError(f"the grid of {place} must have three numbers. {_AGAIN}")
    tiles = {name: _tile(each, where) for name, each, where in parts("tiles")}
    longest = {name: _whole(found.get("longest"), name, f"longest in {place}") for name in tiles if tiles[name].lengths}
    values, narrowing = _file_name(found, "values", place), member(found, "narrowing", (int, float), place)
    if not 0 <= narrowing < 1:
        raise InputError(f"narrowing in {place} cannot be {narrowing}. {_AGAIN}")
    quantizes, is_blank = _flag(found, "quantizes", place), _flag(found, "is_blank", place)
    arguments = found["arguments"]
    launch = SavedLaunch(arguments, grid, tiles, storages, views, longest, values, quantizes, narrowing, is_blank)
    for name in [*tiles, *(each.extent for each in tiles.values() if each.extent is not None)]:
        _whole(launch.numbers, name, f"the arguments of {place}", least=1)
    return launch


def _storage(found: Any, place: str) -> Storage:
    size, misalignment = _whole(found, "size", place, least=1), _whole(found, "misalignment", place, most=255)
    if (role := member(found, "role", str, place)) not in _ROLES:
        raise InputError(f"the role of {place} is {brief(role)}. It must be one of: {', '.join(_ROLES)}.")
    main = member(found, "main", str, place)
    return Storage(size, misalignment, _ROLES[role], main, _flag(found, "is_constant", place))


def _view(found: Any, place: str, storages: Mapping[str, Storage]) -> View:
    dtype, itemsize = member(found, "dtype", str, place), _whole(found, "itemsize", place, least=1, most=16)
    shape, strides = _sizes(found, "shape", place, least=1), _sizes(found, "strides", place)
    storage = member(found, "storage", str, place)
    if not is_known(dtype) or len(shape) != len(strides) or storage not in storages:
        raise InputError(f"{place} has an unknown type or storage, or not one stride for each extent. {_AGAIN}")
    layout = Layout(dtype, itemsize, shape, strides, _whole(found, "offset", place))
    if layout.nbytes > storages[storage].size:
        raise InputError(f"{place} reaches beyond the {storages[storage].size:,} bytes of its storage. {_AGAIN}")
    return View(storage, layout)


def _tile(found: Any, place: str) -> Tile:
    sizes = _sizes(found, "sizes", place, least=1)
    if not sizes:
        raise InputError(f"{place} has no sizes. {_AGAIN}")
    may_shrink, may_grow, holds = (_flag(found, name, place) for name in ("may_shrink", "may_grow", "holds_for_a_kind"))
    axis = None if found.get("axis") is None else _whole(found, "axis", place, most=2)
    lengths = member(found, "lengths", list, place)
    if not all(isinstance(each, str) for each in lengths):
        raise InputError(f"the lengths of {place} must be names of arguments. {_AGAIN}")
    return Tile(sizes, may_shrink, may_grow, holds, axis, member(found, "extent", str, place, None), tuple(lengths))


def _check_argument(value: Any, place: str, views: Mapping[str, View], depth: int = 0) -> None:
    match value:
        case list() if depth < _DEEPEST:
            for each in value:
                _check_argument(each, place, views, depth + 1)
        case {"constexpr": inner} if depth < _DEEPEST:
            _check_argument(inner, place, views, depth + 1)
        case {"tensor": str(name)} if name in views:
            pass
        case {"empty": str()} | {"dtype": str()}:
            pass
        case list() | dict():
            raise InputError(f"{place} is {brief(value)}, which is no argument. {_AGAIN}")


def _whole(parent: Any, name: str, place: str, least: int = 0, most: float = math.inf) -> int:
    value: int = member(parent, name, int, place)
    if isinstance(value, bool) or not least <= value <= min(most, 2**63 - 1):
        raise InputError(f"{name} in {place} cannot be {brief(value)}. {_AGAIN}")
    return value


def _sizes(parent: Any, name: str, place: str, least: int = 0) -> tuple[int, ...]:
    return tuple(_whole({name: each}, name, place, least) for each in member(parent, name, list, place))


def _flag(parent: Any, name: str, place: str) -> bool:
    if not isinstance(value := parent.get(name), bool):
        raise InputError(f"{name} in {place} must be true or false, not {brief(value)}. {_AGAIN}")
    return value


def _file_name(parent: Any, name: str, place: str) -> str:
    value: str = member(parent, name, str, place)
    if value in ("", ".", "..") or "/" in value or "\0" in value:
        raise InputError(f"{name} in {place} is {brief(value)}. It must name a file beside this one.")
    return value
