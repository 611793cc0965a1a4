"""Which processor this is, and how much memory it has."""

import os
import platform
import re
import resource
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from truetune.core.backend import Device
from truetune.keys.digest import digest

_ARM_CORES = {  # server cores, by implementer and part. Any other core is named by those two numbers
    ("0x41", "0xd0c"): "Neoverse N1",
    ("0x41", "0xd40"): "Neoverse V1",
    ("0x41", "0xd49"): "Neoverse N2",
    ("0x41", "0xd4f"): "Neoverse V2",
}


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
    """Return this CPU. Its `driver` is a hash of its features, since a virtual machine may give models one name."""
    try:
        listing = Path("/proc/cpuinfo").read_text()
    except OSError:
        listing = ""
    cores = [dict(re.findall(r"^(.+?)\s*: (.*)$", each, re.MULTILINE)) for each in listing.split("\n\n")]
    first = cores[0]
    features = first.get("flags") or first.get("Features") or first.get("features") or first.get("isa", "")
    names = sorted({name for core in cores if (name := _name_of(core))})  # a chip may mix large and small cores
    return Device(" + ".join(names) or platform.processor() or platform.machine(), driver=digest(features)[:8])


def _name_of(core: Mapping[str, str]) -> str:
    """Return a core's name from its entry in /proc/cpuinfo. On Arm, `model name` names only the family."""
    if "CPU part" in core:
        maker, part = core.get("CPU implementer", ""), core["CPU part"]
        return _ARM_CORES.get((maker, part), f"Arm CPU {maker}:{part}")
    if "marchid" in core:
        return core.get("uarch") or f"RISC-V CPU {core.get('mvendorid', '')}:{core['marchid']}"
    return core.get("model name") or core.get("cpu", "")  # the second is POWER's
