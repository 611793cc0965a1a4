"""Building one variant of a CUDA kernel, and its deadline twin."""

import functools
import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from truetune.backends.compiled import definitions
from truetune.backends.cuda.headers import STAND_INS, header_folders
from truetune.core.backend import Artifact
from truetune.core.digest import digest
from truetune.devices.cuda import nvrtc

_LIBRARY = (
    rb"(?:cub|cuda|thrust)/.*|cuda_\w+\.h|mma\.h|cooperative_groups.*|c?(?:std\w+|math|float|limits|assert)(?:\.h)?"
)
_LIBRARY_HEAD = re.compile(rb"(?:\s*(?://.*|#include\s*<(?:%s)>))*" % _LIBRARY)
_LIBRARY_MACROS = ("CUB_", "THRUST_", "CCCL_", "_", "LIBCUDACXX_", "NDEBUG")


def compile_variant(
    source: bytes, name: str, macros: Mapping[str, str], flags: Sequence[str], names: Sequence[str], precompile: bool
) -> nvrtc.Compiled:
    """Compile with the parameters defined after NVRTC's own header and any opening includes of CUDA's.

    So a parameter such as T cannot clash with a name inside those, and CCCL's headers can be precompiled.
    """
    forced = any(flag.startswith(("-include", "--pre-include")) for flag in flags)
    early = {macro: value for macro, value in macros.items() if forced or macro.startswith(_LIBRARY_MACROS)}
    options = (*flags, *definitions(early), *(f"-I{folder}" for folder in header_folders()), "--ptxas-options=-v")
    head = found[0] if (found := _LIBRARY_HEAD.match(source)) else b""
    opening, header = head + b"\n", None
    if precompile and not early and re.search(rb"<(?:cub|cuda|thrust)/", head):
        opening += b"#pragma nv_hdrstop\n"
        header = _precompiled(opening, name, options)
    late = "".join(
        f"#define {macro} {' '.join(macros[macro].splitlines())}\n" for macro in macros if macro not in early
    )
    text = opening + late.encode() + b"#line %d\n" % (head.count(b"\n") + 1) + source[len(head) :]
    using = [f"--use-pch={header.name}/pch"] if header else []
    return nvrtc.compile_source(text, name, [*options, *using], names, STAND_INS)


@functools.lru_cache(maxsize=1)
def _precompiled(opening: bytes, name: str, options: tuple[str, ...]) -> "tempfile.TemporaryDirectory[str] | None":
    """Return the folder of a precompiled header. Only the process that made one can use it."""
    folder = tempfile.TemporaryDirectory(prefix="truetune-")
    nvrtc.compile_source(opening, name, [*options, f"--create-pch={folder.name}/pch"], (), STAND_INS)
    return folder if Path(folder.name, "pch").exists() else None


def artifact_of(compiled: nvrtc.Compiled, entry: str) -> Artifact:
    """Return the cubin with its PTX packed behind it, and the figures that the assembler printed."""
    symbol = compiled.symbols[entry]
    report = compiled.log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry")[0]
    figures = {
        "registers": r"Used (\d+) reg",
        "spill_bytes": r"(\d+) bytes spill stores",
        "shared_bytes": r"(\d+) bytes smem",
    }
    usage = {name: int(found[1]) if (found := re.search(pattern, report)) else 0 for name, pattern in figures.items()}
    details = {"symbol": symbol, "symbols": dict(compiled.symbols), "cubin_bytes": len(compiled.cubin)}
    return Artifact(digest(compiled.cubin, symbol), compiled.cubin + zlib.compress(compiled.ptx, 1), usage, details)


def build_twin(artifact: Artifact, threads: int) -> Artifact | None:
    from truetune.backends.cuda.twin import instrument

    ptx = zlib.decompress(artifact.code[artifact.details["cubin_bytes"] :]).decode()
    guarded = instrument(ptx, artifact.details["symbol"], threads)
    target = re.search(r"\.target\s+(\w+)", ptx)
    cubin = _assemble(guarded.encode(), target[1]) if guarded and target else None
    return Artifact(digest(cubin), cubin, details={**artifact.details, "cubin_bytes": len(cubin)}) if cubin else None


def _assemble(ptx: bytes, target: str) -> bytes | None:
    try:
        from cuda.bindings import nvjitlink

        handle = nvjitlink.create(2, [f"-arch={target}", "-no-cache"])
    except Exception:  # without the library there are no twins, and killing the worker remains
        return None
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx + b"\0", len(ptx) + 1, "twin.ptx")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
    except nvjitlink.nvJitLinkError:
        return None
    finally:
        nvjitlink.destroy(handle)
    return bytes(cubin)
