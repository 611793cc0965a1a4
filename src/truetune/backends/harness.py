"""Building and loading C code of our own, such as the host's timer."""

import ctypes
import functools

from truetune.backends.library import load
from truetune.core.backend import Artifact
from truetune.core.errors import InputError
from truetune.devices.host.timer import harness_source
from truetune.keys.digest import digest
from truetune.toolchain.cache import BuildCache
from truetune.toolchain.host_compiler import Compiler


def load_harness(compiler: Compiler) -> ctypes.CDLL:
    return load_helper(compiler, harness_source())


@functools.cache
def load_helper(compiler: Compiler, source: str) -> ctypes.CDLL:
    """Build some C, or take it from the cache, and load it."""
    source = f'extern "C" {{\n{source}}}\n' if compiler.cplusplus else source
    key, cache = digest(source, compiler.fingerprint), BuildCache()
    if (harness := cache.get(key)) is None:
        library = compiler.build(source, [])
        if not library.code:
            raise InputError(f"the compiler cannot build a shared library: {library.log.strip()[:500]}")
        cache.put(key, harness := Artifact(key, library.code))
    return load(harness)
