"""Spaces declared in a source file, by lines such as `// %RANGE% TUNE_THREADS tpb 128:1024:128`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.space.space import require_few_parameters

REGISTRY = "cccl_meta_bench.csv"

_MARKED = re.compile(r"//\s*%RANGE%(.*)")
_FIELDS = re.compile(r"\s+([A-Za-z_]\w*)\s+(\w+)\s+([-+]?\d{1,18}):([-+]?\d{1,18}):([-+]?\d{1,18})\s*", re.ASCII)
_VALUE = re.compile(r"(\w+)_(-?\d{1,18})(?:\.|$)", re.ASCII)
_VARIANT = re.compile(f"(?:{_VALUE.pattern})+", re.ASCII)


@dataclass(frozen=True)
class Range:
    macro: str
    short: str
    values: range


def parse_ranges(text: str, place: str) -> list[Range]:
    """Return the ranges in a source text, in order. `place` names the file in errors.

    >>> list(parse_ranges("// %RANGE% TUNE_ITEMS ipt 1:6:2", "sum.cu")[0].values)
    [1, 3, 5]
    """
    ranges: list[Range] = []
    for number, line in _lines(text):
        if marked := _MARKED.match(line):
            ranges.append(_placed(marked[1], ranges, place, number))
    return ranges


def parse_registry(text: str, place: str) -> dict[str, list[Range]]:
    """Return the ranges of each benchmark in CCCL's `cccl_meta_bench.csv`.

    >>> parse_registry("ctk_version,13.0\\nsum,TUNE_ITEMS|ipt=1:6:2", "")["sum"][0].short
    'ipt'
    """
    benchmarks: dict[str, list[Range]] = {}
    for number, line in _lines(text):
        name, *fields = (field.strip() for field in line.split(","))
        if name not in ("", "ctk_version", "cccl_revision"):
            ranges = benchmarks[name] = []
            for field in filter(None, fields):
                ranges.append(_placed(" " + re.sub("[|=]", " ", field), ranges, place, number))
    return benchmarks


def count_variants(ranges: Iterable[Range]) -> int:
    return math.prod(len(each.values) for each in ranges)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = re.split(r"\r\n|\r|\n", text.replace("\xa0", " "))
    return enumerate(map(str.strip, lines), 1)


def _placed(text: str, earlier: Sequence[Range], place: str, number: int) -> Range:
    try:
        return _parse(text, earlier)
    except InputError as error:
        raise InputError(f"{place}, line {number}: {error}") from None


def _parse(text: str, earlier: Sequence[Range]) -> Range:
    fields = _FIELDS.fullmatch(text)
    if not fields:
        raise InputError(f'a range must read "%RANGE% MACRO short low:high:step", not "%RANGE%{text.rstrip()}".')
    macro, short = fields[1], fields[2]
    low, high, step = map(int, fields.groups()[2:])
    if step < 1:
        raise InputError(f"the step of {macro} is {step}; it must be at least 1.")
    if low > high:
        raise InputError(f"the range of {macro} starts at {low}, above its end {high}.")
    require_few_parameters(len(earlier) + 1)
    for other in earlier:
        if macro == other.macro or short == other.short:
            raise InputError(f"{macro if macro == other.macro else short} is declared twice.")
    return Range(macro, short, range(low, high + 1, step))


def variant_name(config: Mapping[str, Any], short_names: Mapping[str, str]) -> str:
    """Return a config's name in CCCL's style.

    >>> variant_name({"TUNE_BIAS": -12, "TUNE_THREADS": 256}, {"TUNE_BIAS": "bif", "TUNE_THREADS": "tpb"})
    'bif_-12.tpb_256'
    """
    return ".".join(f"{short}_{config[macro]}" for macro, short in short_names.items() if macro in config) or "base"


def variant_values(name: str) -> Config | None:
    """Return the values in a variant's name by short name, or None if it is no such name.

    >>> variant_values("bif_-12.vsp2_1"), variant_values("base"), variant_values("other")
    ({'bif': -12, 'vsp2': 1}, {}, None)
    """
    if not _VARIANT.fullmatch(name):
        return Config() if name == "base" else None
    return Config({short: int(value) for short, value in _VALUE.findall(name)})
