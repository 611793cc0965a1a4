"""Which processor this is."""

import platform
import re
from contextlib import suppress
from pathlib import Path

from truetune.core.backend import Device
from truetune.core.digest import digest


def this_cpu() -> Device:
    name, features = platform.processor() or platform.machine(), ""
    with suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text().split("\n\n")[0], re.MULTILINE))
        name, features = fields.get("model name", name), fields.get("flags") or fields.get("Features", "")
    return Device(name, driver=digest(features)[:8])
