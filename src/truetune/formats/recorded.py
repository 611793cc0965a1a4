"""Recorded spaces: every config of a kernel, with what became of it on one device.

The file is CSV, gzipped or not: a column for each parameter, then `time_ms` and, optionally, `status`.
"""

import csv
import io
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.core.config import Config
from truetune.core.errors import InputError, placed, suggest
from truetune.core.trial import Status
from truetune.formats.files import are_whole, read_text
from truetune.formats.marks import TRIAL_COLUMNS
from truetune.space.space import require_few_parameters
from truetune.space.values import MAX_LISTED, MAX_LISTED_VALUES

MAX_COLUMNS = 1_000
_DELIMITERS = ",;\t|"
_HEAD = 200_000  # the header must name the time column within this many characters of the file's start
_MOST_FRACTIONS = 32  # a column with more different fractions holds a measurement, unless it tells rows apart
_DURATION = re.compile(r".*(_(s|ms|us|ns|seconds)|time)", re.IGNORECASE)  # the name of a column, such as compile_ms
_TIME, _STATUS, _BUILD_TIME = "time_ms", "status", "build_s"
_SUFFIXES = re.compile(r"(\.(csv|tsv|txt|json|gz))+$", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_COMMA_DECIMAL = re.compile(r"[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_POINT_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+")
_SPACE_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}( [0-9]{3})+([.,][0-9]+)?")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#+)")
_ESCAPED_FORMULA = re.compile(r"'\s*[=+\-@]")
_PROBLEM = ("workload", "job", "device")  # columns of our own export
_NO_TIME = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_NO_HEADER = f"there is no header with a {_TIME} column. Expected one such as TILE,UNROLL,{_TIME},status."
_AMBIGUOUS = "could mark decimals or thousands. Write numbers with one decimal mark and no thousands separators."

_Line = tuple[int, list[str]]
_Cell = int | float | bool | str
_Columns = dict[str, list[_Cell]]


@dataclass(frozen=True)
class RecordedOutcome:
    """How a config ended. `seconds` is None unless the status is `ok`."""

    status: Status
    seconds: float | None = None


@dataclass(frozen=True)
class RecordedSpace:
    """The configs of one kernel on one device, in the file's order. A config with no entry is outside the space."""

    kernel: str
    device: str
    outcomes: Mapping[Config, RecordedOutcome]

    def by_workload(self, axes: Sequence[str]) -> dict[Config, dict[Config, RecordedOutcome]]:
        """Return the outcomes by workload and then config, where the columns called `axes` name the workload."""
        columns = list(next(iter(self.outcomes)))
        axes = [_column_named(name, columns) for name in axes]
        if axes and set(columns) <= set(axes):
            raise InputError("--axes names every column, which leaves no parameter. Name only those of the shapes.")
        tables: dict[Config, dict[Config, RecordedOutcome]] = {}
        for row, outcome in self.outcomes.items():
            config = Config((name, value) for name, value in row.items() if name not in axes) if axes else row
            tables.setdefault(Config((name, row[name]) for name in axes), {})[config] = outcome
        return tables


def _column_named(name: str, columns: Sequence[str]) -> str:
    """Return the column that `--axes` names. Case matters only if two columns differ in nothing else."""
    alike = [name] if name in columns else [each for each in columns if each.lower() == name.lower()]
    if len(alike) > 1:
        raise InputError(f"--axes names {name}, which could be the column {alike[0]} or {alike[1]}. Spell it as one.")
    if not alike:
        raise InputError(f"--axes names {name}, which is not a column. {suggest(name, columns)}")
    return alike[0]


def read_recording(path: str | os.PathLike[str]) -> RecordedSpace:
    """Read `KERNEL-DEVICE.csv` or `KERNEL-DEVICE.csv.gz`."""
    path = Path(path)
    with placed(path):
        return RecordedSpace(*names_in(path), _outcomes(read_text(path, whole=True)))


def names_in(path: Path) -> tuple[str, str]:
    """Return the kernel and the device that a file is named for.

    >>> names_in(Path("gemm-RTX_3090.csv.gz")), names_in(Path("scan.csv"))
    (('gemm', 'RTX_3090'), ('scan', 'recorded'))
    """
    kernel, _, device = _SUFFIXES.sub("", path.name).partition("-")
    return kernel or "kernel", device or "recorded"


def _outcomes(text: str) -> dict[Config, RecordedOutcome]:
    header, lines, delimiter = _table(text)
    _refuse_several_problems(header, lines)
    _refuse_grouping_points(header, lines)
    columns = {name: _column(name, place, lines, delimiter) for place, name in enumerate(header) if name}
    times, statuses = columns.pop(_TIME), columns.pop(_STATUS, [None] * len(lines))
    columns = _parameters(columns, header)
    if not columns:
        raise InputError(f"the header names no parameter. Add a column for each, beside {_TIME}.")
    require_few_parameters(len(columns))
    outcomes: dict[Config, RecordedOutcome] = {}
    for (number, _), time, status, *values in zip(lines, times, statuses, *columns.values(), strict=True):
        config = Config(zip(columns, values, strict=True))
        if "" in values:
            raise InputError(f"line {number} has no value for {list(columns)[values.index('')]}. Fill or remove it.")
        for name, value in config.items():
            if isinstance(value, str) and _SPREADSHEET_ERROR.fullmatch(value):
                raise InputError(f"line {number}: {name} is {value}, a spreadsheet's error. Put the value there.")
        outcome = _outcome(time, status, number)
        if outcomes.setdefault(config, outcome) != outcome:
            raise InputError(f"line {number} gives {config.label} a second, different outcome. Keep one row for it.")
    return outcomes


def _parameters(columns: _Columns, header: Sequence[str]) -> _Columns:
    """Return the columns that hold parameters or axes, without those that hold further measurements or notes."""
    ignored = {_BUILD_TIME, *(TRIAL_COLUMNS if _is_our_export(header) else ())}
    columns = {name: column for name, column in columns.items() if name.lower() not in ignored}
    before_time = set(header[: header.index(_TIME)])
    doubtful = {name for name, column in columns.items() if _is_like_a_measurement(name, column, name in before_time)}
    chosen = [name for name in columns if name in before_time and name not in doubtful]
    # Add more columns only while rows cannot be told apart: first those after the time that look like parameters, and
    # then the doubtful ones in turn. A measurement has more different values than a parameter, so it comes last.
    after_time = [name for name in columns if name not in before_time and name not in doubtful]
    in_turn = sorted(doubtful, key=lambda name: (len(set(columns[name])), name))
    groups, most_groups = _groups([columns[name] for name in chosen]), len(set(_groups(columns.values())))
    for names in (after_time, *([name] for name in in_turn)):
        if len(set(groups)) == most_groups:
            break
        added = [columns[name] for name in names]
        finer = _groups([groups, *added] if groups else added)
        if len(set(finer)) > len(set(groups)):
            chosen, groups = chosen + names, finer
    return {name: column for name, column in columns.items() if name in chosen}


def _is_like_a_measurement(name: str, column: Sequence[_Cell], is_before_time: bool) -> bool:
    fractions = {value for value in column if isinstance(value, float)}
    if is_before_time:
        return len(fractions) > _MOST_FRACTIONS or bool(fractions and _DURATION.fullmatch(name))
    return bool(fractions) or "" in column


def _groups(columns: Iterable[Sequence[_Cell]]) -> list[int]:
    """Return a number for each row, which is the same for rows that agree in these columns."""
    numbers: dict[tuple[_Cell, ...], int] = {}
    return [numbers.setdefault(row, len(numbers)) for row in zip(*columns, strict=True)]


def _is_our_export(header: Sequence[str]) -> bool:
    return set(_PROBLEM) <= set(header)


def _refuse_several_problems(header: Sequence[str], lines: Sequence[_Line]) -> None:
    if not _is_our_export(header):
        return
    for name in _PROBLEM:
        place = header.index(name)
        if (count := len({row[place] for _, row in lines})) > 1:
            raise InputError(
                f"it holds {count:,} {name}s, and a recorded space has one. Keep one's rows, or analyze the store."
            )


def _refuse_grouping_points(header: Sequence[str], lines: Sequence[_Line]) -> None:
    """Refuse a value such as 1.024 in a file with decimal commas, where it could mean 1024."""
    time_at = header.index(_TIME)
    if any(_COMMA_DECIMAL.fullmatch(row[time_at]) for _, row in lines):
        for number, row in lines:
            for name, cell in zip(header[:time_at], row, strict=False):
                if _POINT_GROUPED.fullmatch(cell):
                    raise InputError(f"line {number}: the point in {name} {cell} {_AMBIGUOUS}")


def _table(text: str) -> tuple[list[str], list[_Line], str]:
    """Return the header, the rows under it with their line numbers, and the delimiter. Titles above are skipped."""
    delimiter = _delimiter(text)
    if text.count(delimiter) > MAX_LISTED_VALUES or max(map(text.count, "\r\n")) > MAX_LISTED + 1:
        raise InputError(f"it has more than {MAX_LISTED:,} rows or {MAX_LISTED_VALUES:,} cells. Split it.")
    rest = _lines(text, delimiter)
    cells = next((cells for _, cells in rest if _is_header(cells)), [])
    if not cells:  # `_delimiter` saw only the start of the file, which ended inside a name such as time_ms_max
        raise InputError(_NO_HEADER)
    _require_few_columns(cells)
    header = [name.lower() if name.lower() in (_TIME, _STATUS) else name for name in cells]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"the header has two columns named {repeated[0]}. Rename or remove one.")
    named = max(place for place, name in enumerate(header) if name) + 1
    lines = [(number, _fitted(row, named, number)) for number, row in rest if row != cells]
    if not lines:
        raise InputError("there are no rows under the header. Add one for each config.")
    return header, lines, delimiter


def _delimiter(text: str) -> str:
    """Return the delimiter that sets `time_ms` apart."""
    for delimiter in _DELIMITERS:
        with suppress(InputError):  # under another delimiter, a wide row is one field that is too long
            if any(_is_header(cells) for _, cells in _lines(text[:_HEAD], delimiter)):
                return delimiter
    for delimiter in _DELIMITERS:  # the header may name the time further on
        _require_few_columns(text[:_HEAD].partition("\n")[0].split(delimiter))
    raise InputError(_NO_HEADER)


def _require_few_columns(names: Sequence[str]) -> None:
    if sum(map(bool, names)) > MAX_COLUMNS:
        raise InputError(f"the header has more than {MAX_COLUMNS:,} columns. Keep the parameters, {_TIME} and status.")


def _is_header(cells: Sequence[str]) -> bool:
    return _TIME in map(str.lower, cells)


def _lines(text: str, delimiter: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := list(map(_plain, row))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not CSV ({error}). Look for a quote left open.") from None


def _plain(cell: str) -> str:
    """Return a cell's number in ASCII without spaces, or its text without the `'` that guards against formulas."""
    cell = cell.strip()
    if cell.isascii() and " " not in cell and "'" not in cell:
        return cell
    number = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if _SPACE_GROUPED.fullmatch(number) and (not cell.isascii() or not number.replace(" ", "").isdecimal()):
        return number.replace(" ", "")  # with plain spaces, 128 256 may be a pair
    if _DECIMAL.fullmatch(number) and sum(map(str.isdecimal, cell)) == sum(map(str.isdecimal, number)):  # not 2²
        return number
    return cell[1:] if _ESCAPED_FORMULA.match(cell) else cell


def _fitted(row: list[str], named: int, number: int) -> list[str]:
    """Return a row, if it has a cell for each of the `named` columns and nothing after them."""
    if len(row) < named or any(row[named:]):
        raise InputError(
            f"line {number} has {len(row)} fields, but the header has {named}. "
            "Remove the line if it is cut off or no config, and quote any value that holds the delimiter."
        )
    return row


def _column(name: str, place: int, lines: Sequence[_Line], delimiter: str) -> list[_Cell]:
    """Return a column's values. Decimal commas are read as such unless they could as well group thousands."""
    first_at = {row[place]: number for number, row in reversed(lines)}
    commas = [cell for cell in first_at if _COMMA_DECIMAL.fullmatch(cell)]
    points = any("." in cell and _DECIMAL.fullmatch(cell) for cell in first_at)
    if commas and (points or (delimiter != ";" and all(map(_GROUPED.fullmatch, commas)))):
        raise InputError(f"line {first_at[commas[-1]]}: the comma in {name} {commas[-1]} {_AMBIGUOUS}")
    decimals = {cell: cell.replace(",", ".") for cell in commas}
    values = {cell: _value(decimals.get(cell, cell)) for cell in first_at}
    if are_whole(values.values()):
        values = {cell: int(value) for cell, value in values.items()}
    return [values[row[place]] for _, row in lines]


def _value(cell: str) -> _Cell:
    if _INTEGER.fullmatch(cell):
        return int(cell)
    if _DECIMAL.fullmatch(cell) and math.isfinite(float(cell)):
        return float(cell)
    return {"true": True, "false": False}.get(cell.lower(), cell)


def _outcome(time: _Cell, status: _Cell | None, number: int) -> RecordedOutcome:
    if status is None:
        status = "launch_failed" if isinstance(time, str) and time.lower() in _NO_TIME else "ok"
    word = str(status).lower()
    try:
        if Status(word) is not Status.OK:
            return RecordedOutcome(Status(word))
    except ValueError:
        raise InputError(f"line {number}: {status!r} is not a status. {suggest(word, Status)}") from None
    if isinstance(time, str | bool) or not 1e-12 < time < 1e12:
        raise InputError(
            f'line {number}: {_TIME} is "{time}", but a config that ran needs a positive number of milliseconds. '
            "Correct it, or give the row a failed status."
        )
    return RecordedOutcome(Status.OK, time / 1000)
