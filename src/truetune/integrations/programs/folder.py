"""From what a program's processes saved to a folder of jobs."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetune.capture.saved import SavedLaunch
from truetune.capture.tiles import TRITONS_DEFAULTS
from truetune.core.errors import InputError
from truetune.engine.explain import plain_name
from truetune.integrations.programs.files import (
    HEADER,
    INDEX,
    JOB,
    KERNEL,
    LAUNCHES,
    Entry,
    launch_from,
    read_index,
    sealed,
)
from truetune.keys.digest import digest

LEAST_SHARE = 0.005  # of the device's time, that a kernel must take to get a job
_COVERED, _MOST_WORKLOADS = 0.98, 8  # a job gets its kinds of call until they cover this share of its time
# A config may give each warp at most this many times the elements that the program gives it, or the second factor if
# the kernel already uses many registers. With more, it tends to spill registers and to compile for very long.
_MOST_WORK, _MOST_WORK_IF_TIGHT, _TIGHT_REGISTERS = 4, 2, 168
_REGISTER_CAPS = 32, 40, 64, 80, 128, 168  # at each, more warps fit on a multiprocessor
_IGNORE = ".gitignore"

_TEMPLATE = '''"""{name} took {share:.1%} of the device's time. Its source is copied to {kernel}."""

import truetune as tt

# From {file}
kernel = tt.CapturedKernel("{launches}")
job = tt.Job(
    kernel,
    tt.Space(
        {{
{parameters}
        }},
{where}        # The program's own setting, which is also the reference.
        default={default},
    ),
    workloads=[
{workloads}
    ],
    weights={weights},  # each one's percent of the device's time
    arguments=kernel.arguments,
    each={each},
)
'''


@dataclass
class CallKind:
    """A kind of call of one kernel, over all processes."""

    name: str
    file: str
    source: str
    own: Mapping[str, Any]  # the program's setting of all that may be tuned
    why_unsaved: str
    registers: int = 0  # of each thread
    launches: int = 0
    seconds: float = 0.0
    saved: list[tuple[str, SavedLaunch]] = field(default_factory=list)  # with the name of its call
    job: str = ""  # the folder of the job that has it

    @property
    def is_blank(self) -> bool:
        return bool(self.saved) and self.saved[0][1].is_blank


@dataclass
class Capture:
    kinds: list[CallKind]
    others: dict[str, list[float]]  # the count and seconds of each kernel that is not a `triton.jit` function's
    sees_all: bool  # if False, only Triton's kernels could be timed, and `others` is empty

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.kinds) + sum(seconds for _, seconds in self.others.values())

    def share(self, kinds: Iterable[CallKind]) -> float:
        return sum(each.seconds for each in kinds) / (self.seconds or 1.0)


def merged(journals: Sequence[Mapping[str, Any]], scratch: Path) -> Capture:
    """Add up what all processes saw. A kind takes the saved launches of the first process that had real values."""
    kinds: dict[tuple[str, ...], CallKind] = {}
    others: dict[str, list[float]] = defaultdict(lambda: [0, 0.0])
    for journal in journals:
        for symbol, (launches, seconds) in (journal["others"] or {}).items():
            name = plain_name(symbol)
            others[name] = [others[name][0] + launches, others[name][1] + seconds]
        for each in journal["kernels"]:
            new = CallKind(each["name"], each["file"], each["source"], each["own"], each["why_unsaved"])
            kind = kinds.setdefault((each["source"], each["kind"] or each["name"]), new)
            kind.launches += each["launches"]
            kind.seconds += each["seconds"]
            saved = [(call, _read_launch(scratch / values, call)) for call, values in each["saved"]]
            if saved and (not kind.saved or kind.is_blank):
                kind.saved, kind.registers = saved, each["registers"]
    ranked = sorted(kinds.values(), key=lambda each: (-each.seconds, -each.launches))
    return Capture(ranked, others, all(each["others"] is not None for each in journals))


def _read_launch(values: Path, call: str) -> SavedLaunch:
    return launch_from(json.loads(values.with_suffix(".json").read_text()), call)


def write_jobs(capture: Capture, scratch: Path, folder: Path) -> None:
    """Fill an empty folder. A kernel has a job for each setting that the program gave it."""
    entries, jobs_of = [], Counter[str]()
    for kinds in _grouped(capture):
        source = (scratch / f"{kinds[0].source}.py").read_text(encoding="utf-8")
        if not _parameters(kinds, source):
            continue
        kernel = kinds[0].name
        jobs_of[kernel] += 1
        name = kernel if jobs_of[kernel] == 1 else f"{kernel}-{jobs_of[kernel]}"
        _write_job(capture, kinds, name, source, scratch, folder / name)
        shares = {each.saved[0][0]: capture.share([each]) for each in kinds}
        entries.append(Entry(name, shares, _digest_of(folder / name))._asdict())
    (folder / INDEX).write_text(json.dumps(HEADER | {"jobs": entries}, indent=2) + "\n")
    (folder / _IGNORE).write_text("# This folder holds the values of a program's tensors.\n*\n")
    for each in folder.rglob("*"):
        each.chmod(0o700 if each.is_dir() else 0o600)


def _grouped(capture: Capture) -> Iterator[list[CallKind]]:
    """Yield the kinds of call for each job: those that share a source and a setting, and take the most time."""
    groups: dict[tuple[str, str], list[CallKind]] = defaultdict(list)
    for kind in (each for each in capture.kinds if each.saved):
        groups[kind.source, json.dumps(kind.own)].append(kind)
    for kinds in sorted(groups.values(), key=capture.share, reverse=True):
        whole = capture.share(kinds)
        if whole >= LEAST_SHARE or not capture.seconds:
            needed = (each for i, each in enumerate(kinds) if not i or capture.share(kinds[:i]) <= _COVERED * whole)
            yield list(needed)[:_MOST_WORKLOADS]


def _write_job(
    capture: Capture, kinds: Sequence[CallKind], name: str, source: str, scratch: Path, folder: Path
) -> None:
    folder.mkdir()
    (folder / KERNEL).write_text(source, encoding="utf-8")
    calls: dict[str, list[Any]] = defaultdict(list)
    for kind in kinds:
        kind.job = name
        call = kind.saved[0][0]
        for number, (_, launch) in enumerate(kind.saved, 1):
            values = (scratch / launch.values).rename(folder / f"{call}-{number}.npz")
            described = json.loads((scratch / launch.values).with_suffix(".json").read_text())
            calls[call].append(sealed(described | {"values": values.name}, call))
    function = re.findall(r"(?m)^def (\w+)", source)[-1]  # the kernel comes after the functions that it calls
    (folder / LAUNCHES).write_text(json.dumps(HEADER | {"name": name, "function": function, "calls": calls}, indent=1))
    parameters = _parameters(kinds, source)
    text = _TEMPLATE.format(
        name=name,
        share=capture.share(kinds),
        kernel=KERNEL,
        launches=LAUNCHES,
        file=json.dumps(kinds[0].file)[1:-1],
        parameters="\n".join(f'            "{name}": {values},' for name, values in parameters.items()),
        where=_rule(kinds[0], parameters),
        default=repr({name: kinds[0].own[name] for name in parameters}).replace("'", '"'),
        workloads="\n".join(map(_workload, kinds)),
        weights=[max(round(100 * capture.share([each]), 2), 0.01) for each in kinds],
        each=len(kinds) > 1,
    )
    (folder / JOB).write_text(text, encoding="utf-8")


def _parameters(kinds: Sequence[CallKind], source: str) -> dict[str, list[Any]]:
    """Return each tile's sizes, and the launch options near the program's own."""
    own = kinds[0].own
    found: dict[str, list[Any]] = {}
    for name in (each for each in own if each not in TRITONS_DEFAULTS):
        sizes = {own[name], *(size for each in kinds for size in each.saved[0][1].sizes_to_try(name))}
        if len(sizes) > 1:
            found[name] = sorted(sizes)
    warps, stages, registers = (own[name] for name in TRITONS_DEFAULTS)
    if os.environ.get("TRITON_INTERPRET") == "1":  # it ignores launch options
        return found
    found["num_warps"] = sorted({warps, *(each for each in (1, 2, 4, 8, 16) if warps / 4 <= each <= warps * 4)})
    if re.search(r"\bfor \w+ in (?!tl\.static_range)", source):  # stages overlap the rounds of a loop
        found["num_stages"] = sorted({stages, 1, 2, 3, 4})
    caps = [each for each in _REGISTER_CAPS if each < kinds[0].registers <= 1.5 * each][-1:]  # the next one down
    if caps or registers:
        found["maxnreg"] = list(dict.fromkeys([registers, None, *caps]))
    return found


def _rule(kind: CallKind, parameters: Mapping[str, Sequence[Any]]) -> str:
    """Return the line of the job's file that limits the elements for each warp, or nothing."""
    tiles = [name for name in parameters if name not in TRITONS_DEFAULTS]
    if not tiles or "num_warps" not in parameters:
        return ""
    factor = _MOST_WORK_IF_TIGHT if kind.registers > _TIGHT_REGISTERS else _MOST_WORK
    most = math.ceil(factor * math.prod(kind.own[name] for name in tiles) / kind.own["num_warps"])
    return f'        where="{" * ".join(tiles)} <= {most} * num_warps",  # more would spill, and compile slowly\n'


def _workload(kind: CallKind) -> str:
    """Return a kind's line in the job's file."""
    call, launch = kind.saved[0]
    first = next(iter(launch.views.values())).layout
    notes = [f"{kind.launches:,} of this kind", f"grid {launch.grid}"]
    if kind.is_blank:
        notes.append("only a warm-up")
    return f'        {{"shape": "{"x".join(map(str, first.shape))}", "call": "{call}"}},  # {", ".join(notes)}'


def _digest_of(folder: Path) -> str:
    """Return a hash of the names of a job's files, and of the contents of those that a user may edit."""
    files = sorted(each for each in folder.iterdir() if each.name != "__pycache__")
    return digest([(each.name, each.read_bytes() if each.name in (JOB, KERNEL, LAUNCHES) else b"") for each in files])


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but an earlier capture that nobody has edited."""
    way_out = "Move it away, or choose another folder with -o."
    if not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is there already, and is not a capture. {way_out}")
    digests = {each.folder: each.digest for each in read_index(folder)}
    for each in sorted(folder.iterdir()):
        if each.name not in (INDEX, _IGNORE) and not (each.is_dir() and digests.get(each.name) == _digest_of(each)):
            raise InputError(f"{each} was added or edited since the last capture. {way_out}")
