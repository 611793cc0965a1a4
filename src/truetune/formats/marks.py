"""What shows that truetune wrote a file, for each kind of output."""

import re
from pathlib import Path

NOTE = "Written by truetune export. Export again rather than edit."  # the first line of a header or a module
PICKS_FORMAT = "truetune-picks"
TRIAL_COLUMNS = ("time_ms", "status", "speedup", "score", "partial", "pick", "workload", "job", "device", "detail")
T4_START = '{"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}, "results": ['
# A server takes each key of a table for a size, and JSON has no comments. So a table's mark is its blank last line.
TABLE_END = "\t \t\t  \t\n"

_READ_AT_MOST = 1 << 20  # characters at the start of a file
_STARTS = {
    "header": re.escape(f"/* {NOTE} */"),
    "python": re.escape(f'"""{NOTE}"""'),
    "json": rf'\{{\s*"format":\s*"{PICKS_FORMAT}"',
    "csv": rf"(.*,)?{','.join(TRIAL_COLUMNS)}[,\n]",
    "t4": re.escape(T4_START) + r'\n(\n\]|\{"configuration": .*"job": .*"device": .*"workload": .*"detail": )',
    "report": r'<!doctype html>\n<html lang="en"><head>(<meta [^>]*>)+<title>truetune: ',
}


def is_marked(path: Path, kind: str) -> bool:
    """Return whether a file is an output of this kind: "report", or a format of `export`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:  # a checkout may have changed the line endings
        start = file.read(_READ_AT_MOST)
    if kind == "table":
        return start.endswith(f"}}\n{TABLE_END}")
    return re.match(_STARTS[kind], start) is not None
