"""Building the kernels that time and check all others."""

import functools
import threading
from importlib.resources import files

from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.devices.cuda import nvrtc
from truetune.devices.cuda.versions import driver_version, why_unusable
from truetune.keys.digest import digest
from truetune.toolchain.cache import BuildCache

KERNELS = (
    "gate",
    "truetune_mark",
    "spin",
    "multiply_add_float32",
    "multiply_add_float64",
    "watch",
    "demote",
    "scan",
    "sum_errors",
    "digest_chunks",
    "copy_chunks",
    "copy_elements",
    "rewrite",
    "add_moves",
)
_building = threading.Lock()


def support_code(cc: str) -> bytes:
    """Return the kernels' binary. If another thread is building it, wait for that."""
    with _building:
        return _built(cc)


@functools.cache
def _built(cc: str) -> bytes:
    source = files(__package__).joinpath("kernels.cu").read_bytes()
    key, cache = digest(source, cc, driver_version()), BuildCache()
    if found := cache.get(key):
        return found.code
    if reason := why_unusable(cc):
        raise InputError(reason)
    compiled = nvrtc.compile_source(source, "kernels.cu", [f"-arch={nvrtc.architecture(cc)}"])
    if not compiled.cubin:
        raise InputError(f"this NVRTC cannot build for compute capability {cc}: {compiled.log.strip()}")
    cache.put(key, Artifact(key, compiled.cubin))
    return compiled.cubin
