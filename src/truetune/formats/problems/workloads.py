"""The workloads of a definition, one on each line. FlashInfer wraps each in a trace, and SOL-ExecBench does not."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

from truetune.core.errors import InputError, placed, suggest
from truetune.core.workload import MAX_WORKLOADS
from truetune.formats.files import read_text
from truetune.formats.problems.definition import Definition
from truetune.formats.problems.members import Members

_INPUT_MEMBERS = {"random": [], "custom": [], "scalar": ["value"], "safetensors": ["path", "tensor_key"]}  # by type
# In the order of the fields of `ErrorLimits`.
TOLERANCE_MEMBERS = "max_atol", "max_rtol", "required_matched_ratio", "max_error_cap", "allow_negative_inf"
_ROOT_VARIABLE = "FLASHINFER_TRACE_DIR"


class Project(Enum):
    """Whose files these are. The two differ in their tolerances, their random inputs and how they build a solution."""

    SOL = "SOL-ExecBench"
    FLASHINFER = "FlashInfer"


@dataclass(frozen=True)
class ErrorLimits:
    """A problem's own tolerance."""

    atol: float = 1e-2
    rtol: float = 1e-2
    matched_share: float = 0.99  # of the elements, which must be within `atol` and `rtol`
    cap: float | None = None  # on the error of every element
    allows_negative_infinity: bool = False


@dataclass(frozen=True)
class Stored:
    """A tensor in a safetensors file."""

    path: Path
    key: str


@dataclass(frozen=True)
class ProblemWorkload:
    project: Project
    uuid: str
    axes: Mapping[str, int]  # all of them
    scalars: Mapping[str, bool | int | float]
    stored: Mapping[str, Stored]
    custom: tuple[str, ...]  # the inputs that the definition makes. Those that are named nowhere are random
    limits: ErrorLimits
    as_read: Mapping[str, Any]


def usual_workloads(definition: Path, name: str) -> Path:
    """Return the file beside a definition, or the one where a FlashInfer trace set keeps it."""
    places = [definition.with_name("workload.jsonl")]
    for folder in definition.parents:
        if folder.name == "definitions":
            places.append(folder.with_name("workloads") / definition.relative_to(folder).with_suffix(".jsonl"))
    if found := [each for each in places if each.is_file()]:
        return found[0]
    raise InputError(f"{name} has no workloads: there is no {' or '.join(map(str, places))}. Give --workloads FILE.")


def read_workloads(path: Path, definition: Definition) -> list[ProblemWorkload]:
    with placed(path):
        text = read_text(path, whole=True)
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not lines:
            raise InputError("it holds no workloads.")
        if len(lines) > MAX_WORKLOADS:
            raise InputError(f"it holds more than {MAX_WORKLOADS:,} workloads. Keep the ones that matter.")
        workloads: dict[str, ProblemWorkload] = {}
        for number, line in lines:
            with placed(f"line {number}"):
                workload = workload_from(_parsed(line), definition, path.absolute().parent)
                earlier = workloads.setdefault(workload.uuid, workload)  # a file of traces repeats its workloads
                if earlier.as_read != workload.as_read:
                    raise InputError(f"another workload has the uuid {workload.uuid}.")
        if len({each.project for each in workloads.values()}) > 1:
            raise InputError("it mixes FlashInfer's traces with SOL-ExecBench's workloads. Split it.")
    return list(workloads.values())


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"it is not JSON: {error.msg} (column {error.colno}). Put one workload on each line."
        ) from None
    except (RecursionError, ValueError):
        raise InputError("it nests too deeply, or has a number of thousands of digits.") from None


def workload_from(document: Any, definition: Definition, folder: Path) -> ProblemWorkload:
    """Return the workload on one parsed line. Its files of tensors are sought from `folder`."""
    project = Project.SOL
    if isinstance(document, dict) and "workload" in document:
        trace = Members(document, "the trace", ("definition", "workload", "solution", "evaluation"))
        if (name := trace.get("definition", str)) != definition.name:
            raise InputError(f"it is a workload of {name}, not of {definition.name}.")
        document = trace.get("workload", dict)
        project = Project.SOL if "tolerance" in document else Project.FLASHINFER  # SOL-ExecBench's traces state one
    found = Members(document, "the workload", ("uuid", "axes", "inputs", "tolerance"))
    given = found.get("axes", dict)
    sizes = Members(given, "the axes", given)
    axes = definition.axes({name: sizes.size(name) for name in given})
    scalars, stored, custom = {}, {}, []
    for name, value in found.get("inputs", dict).items():
        kind, members = _input(name, value, definition)
        if kind == "scalar":
            scalars[name] = members.scalar("value")
        elif kind == "safetensors":
            stored[name] = Stored(_located(members.get("path", str), folder), members.get("tensor_key", str))
        elif kind == "custom":
            custom.append(name)
    if custom and not definition.custom_inputs:
        raise InputError(f"the input {custom[0]} is custom, but the definition has no custom_inputs_entrypoint.")
    limits = _limits(found.get("tolerance", dict, {})) if project is Project.SOL else _flashinfers_limits(definition)
    return ProblemWorkload(project, found.get("uuid", str), axes, scalars, stored, tuple(custom), limits, document)


def _input(name: str, value: Any, definition: Definition) -> tuple[str, Members]:
    if name not in definition.inputs:
        raise InputError(f"{name} is not an input of {definition.name}. {suggest(name, definition.inputs)}")
    place = f"the input {name}"
    kind = Members(value, place, ("type", "value", "path", "tensor_key")).choice("type", _INPUT_MEMBERS)
    return kind, Members(value, place, ["type", *_INPUT_MEMBERS[kind]])


def _located(text: str, folder: Path) -> Path:
    """Return the file that a workload names.

    Its path starts at the root of the trace set, which may lie above `folder`. The path may also include that root.
    """
    parts = PurePosixPath(text).parts
    places = [root / text for root in (folder, *folder.parents)]
    if root := os.environ.get(_ROOT_VARIABLE):
        places += [Path(root, *parts[start:]).absolute() for start in range(len(parts))]
    if found := next(filter(os.path.isfile, places), None):
        return found
    raise InputError(f"{text} was not found from {folder} or above it. Set {_ROOT_VARIABLE} to where it starts.")


def _limits(tolerance: Any) -> ErrorLimits:
    found, usual = Members(tolerance, "the tolerance", TOLERANCE_MEMBERS), ErrorLimits()
    return ErrorLimits(
        found.number("max_atol", usual.atol),
        found.number("max_rtol", usual.rtol),
        found.number("required_matched_ratio", usual.matched_share, most=1),
        found.number("max_error_cap", usual.cap),
        found.get("allow_negative_inf", bool, usual.allows_negative_infinity),
    )


def _flashinfers_limits(definition: Definition) -> ErrorLimits:
    if definition.op_type == "sampling":
        raise InputError("the op_type sampling is not supported: FlashInfer judges it by the frequencies of its draws.")
    if definition.name.startswith("dsa_topk_indexer"):
        raise InputError(f"{definition.name} is not supported: FlashInfer judges it by a rule of its own.")
    is_moe = definition.op_type == "moe" or "moe_fp8_block_scale" in definition.name
    return ErrorLimits(matched_share=0.95 if is_moe else 1.0)
