"""Which processor this is, and how much memory it has."""

import os
import platform
import re
import resource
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


def available_bytes() -> int:
    """Return how much more memory this process may take, within the limits of its container and its own."""
    page, rooms = os.sysconf("SC_PAGE_SIZE"), [usable_bytes()]
    with suppress(OSError, IndexError):
        rooms.append(1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]))
        mapped, resident = (page * int(each) for each in Path("/proc/self/statm").read_text().split()[:2])
        rooms.append(usable_bytes() - resident)
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - mapped)
    return min(rooms)


def this_cpu() -> Device:
    name, features = platform.processor() or platform.machine(), ""
    with suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text().split("\n\n")[0], re.MULTILINE))
        name, features = fields.get("model name", name), fields.get("flags") or fields.get("Features", "")
    return Device(name, driver=digest(features)[:8])
