"""Which processor this is, and how much memory it has."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from truetune.core.backend import Device
from truetune.keys.digest import digest


def usable_bytes() -> int:
    """Return how much memory this machine has, within the limit of its container."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def this_cpu() -> Device:
    name, features = platform.processor() or platform.machine(), ""
    with suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text().split("\n\n")[0], re.MULTILINE))
        name, features = fields.get("model name", name), fields.get("flags") or fields.get("Features", "")
    return Device(name, driver=digest(features)[:8])
