"""Telling a run that was killed from one that went down with its machine."""

import re
from pathlib import Path


def machine_state() -> str:
    """Return a text that changes when the machine restarts or kills for want of memory; empty if there is none."""
    try:
        boot, counters = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/vmstat").read_text()
    except OSError:
        return ""
    return " ".join([boot.strip(), *re.findall(r"(?m)^oom_kill (\d+)", counters)])
