"""Spaces declared in a source file, by lines such as `// %RANGE% TUNE_THREADS tpb 128:1024:128`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from truetune.model.errors import InputError

_MARKED = re.compile(r"//\s*%RANGE%(.*)")
_FIELDS = re.compile(r"\s+([A-Za-z_]\w*)\s+(\w+)\s+([-+]?\d{1,18}):([-+]?\d{1,18}):([-+]?\d{1,18})\s*", re.ASCII)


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
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text.lstrip("\ufeff")), 1):
        if marked := _MARKED.match(line.replace("\xa0", " ").lstrip()):
            try:
                ranges.append(_parse(marked[1], ranges))
            except InputError as error:
                raise InputError(f"{place}, line {number}: {error}") from None
    return ranges


def _parse(text: str, earlier: Iterable[Range]) -> Range:
    fields = _FIELDS.fullmatch(text)
    if not fields:
        raise InputError(f'a range must read "%RANGE% MACRO short low:high:step", not "%RANGE%{text.rstrip()}".')
    macro, short = fields[1], fields[2]
    low, high, step = map(int, fields.groups()[2:])
    if step < 1:
        raise InputError(f"the step of {macro} is {step}; it must be at least 1.")
    if low > high:
        raise InputError(f"the range of {macro} starts at {low}, above its end {high}.")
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
