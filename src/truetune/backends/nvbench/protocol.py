"""Running an NVBench executable, and reading its JSON output."""

import json
import math
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from truetune.backends.nvbench.axes import Axis, Subbench
from truetune.core.backend import Artifact, Device
from truetune.core.errors import InputError
from truetune.core.faults import require_room, stop_if_raised
from truetune.core.trial import CandidateError, Failure, Status
from truetune.workers.programs import run_program
from truetune.workers.reaper import scratch_folder

EXECUTABLE = "benchmark"
_RESULTS = "results.json"
_SAMPLES_TAG = "nv/json/bin:nv/cold/sample_times"
_LISTING_LIMIT_S = 300
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OSError, struct.error)
# Two stopping criteria under which --min-samples decides when to stop. Only the second is in every release of NVBench,
# but it may take five samples where fewer are asked for.
_BY_COUNT = ["sample-count", "--target-samples", "1"]
_BY_ANY_NOISE = ["stdrel", "--min-time", "0", "--max-noise", "1000"]


@dataclass(frozen=True)
class Reading:
    """One state's median time in one run, and how long that whole process took."""

    seconds: float
    wall_s: float


def unpack(code: bytes, folder: Path) -> None:
    (folder / EXECUTABLE).write_bytes(code)
    (folder / EXECUTABLE).chmod(0o700)


@contextmanager
def _listing(base: Artifact, flag: str) -> Iterator[Any]:
    with scratch_folder() as folder:
        unpack(base.code, Path(folder))
        ending = run_program([str(Path(folder, EXECUTABLE)), flag], Path(folder), _LISTING_LIMIT_S)
    if ending.failure:
        raise InputError(f"base cannot answer {flag}: {ending.failure.detail} NVBench needs an NVIDIA GPU and driver.")
    try:
        text = ending.stdout.decode(errors="replace")
        yield json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except _MALFORMED:
        raise InputError(f"base does not answer {flag} as NVBench does. Does it register a benchmark?") from None


def list_subbenches(base: Artifact) -> list[Subbench]:
    with _listing(base, "--jsonlist-benches") as answer:
        return [Subbench(each["name"], list(map(_axis, each["axes"] or ()))) for each in answer["benchmarks"]]


def _axis(listed: Mapping[str, Any]) -> Axis:
    def spelling(value: Mapping[str, Any]) -> str:
        return str(value.get("value", value["description"] or value["input_string"]))

    name = listed["name"] + (f"[{listed['flags']}]" if listed["flags"] else "")
    return Axis(name, listed["type"], {value["input_string"]: spelling(value) for value in listed["values"]})


def list_devices(base: Artifact) -> list[Device]:
    with _listing(base, "--jsonlist-devices") as answer:
        devices = [
            Device(each["name"], f"{each['sm_version'] // 100}.{each['sm_version'] % 100 // 10}", index=each["id"])
            for each in answer["devices"] or ()
        ]
    if not devices:
        raise InputError("NVBench sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    return devices


def sampling_flags(executable: Path) -> list[str]:
    """Return the flags with which this release of NVBench takes the samples that are asked for, and no others."""
    offered = run_program([str(executable), "--help"], executable.parent, _LISTING_LIMIT_S).log
    criterion = _BY_COUNT if _BY_COUNT[0] in offered else _BY_ANY_NOISE
    flags = ["--stopping-criterion", *criterion, "--timeout", "2"]
    return [*flags, "--no-batch"] if "--no-batch" in offered else flags


def measure(
    executable: Path, flags: Sequence[str], requests: Sequence[tuple[Sequence[str], int]], limit_s: float
) -> list[Reading | Failure]:
    """Measure several states in one process. A request is a state's arguments, and how many samples to take.

    Raises:
        CandidateError: the process as a whole failed.
    """
    arguments = [word for state, count in requests for word in (*state, "--min-samples", str(count))]
    command = [str(executable), "--jsonbin", _RESULTS, "-q", *flags, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        ending = run_program(command, Path(folder), limit_s)
        if ending.failure:
            raise CandidateError(ending.failure)
        try:
            benchmarks = json.loads(Path(folder, _RESULTS).read_bytes())["benchmarks"]
            pairs = zip(benchmarks, requests, strict=True)
            readings = [_reading(each["states"], Path(folder), ending.seconds) for each, _ in pairs]
        except _MALFORMED as error:
            stop_if_raised(error)
            require_room(folder)  # before the files that filled it are removed
            detail = f"it ended without readable results ({type(error).__name__})."
            raise CandidateError(Failure(Status.CRASHED, detail)) from None
        if any(isinstance(each, Failure) for each in readings):
            require_room(folder)
        return readings


def _reading(states: Sequence[Mapping[str, Any]], folder: Path, wall_s: float) -> Reading | Failure:
    (state,) = states
    if state["is_skipped"]:
        reason = " ".join(str(state.get("skip_reason")).split())[:400].rstrip(".")
        return Failure(Status.LAUNCH_FAILED, f"NVBench skipped it: {reason}.")
    tagged = [summary for summary in state["summaries"] or () if summary["tag"] == _SAMPLES_TAG]
    data = {entry["name"]: entry["value"] for summary in tagged for entry in summary.get("data") or ()}
    if not int(data.get("size", 0)):
        return Failure(Status.LAUNCH_FAILED, "NVBench kept no GPU samples of it. Is the GPU throttled?")
    seconds = median(struct.unpack(f"<{data['size']}f", (folder / data["filename"]).read_bytes()))
    if not 0 < seconds < math.inf:
        return Failure(Status.LAUNCH_FAILED, f"NVBench gave it a time of {seconds} s.")
    return Reading(seconds, wall_s)
