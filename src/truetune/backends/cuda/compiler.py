"""Building one variant of a CUDA kernel, and its deadline twin."""

import functools
import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path

from truetune.backends.cuda.headers import header_folders, stand_ins_for
from truetune.core.backend import Artifact
from truetune.devices.cuda import nvrtc
from truetune.keys.digest import digest
from truetune.toolchain.flags import definitions
from truetune.toolchain.nvcc import report_on, usage_in
from truetune.toolchain.opening import opening_of, split_macros
from truetune.toolchain.sources import Sources

_PRECOMPILES = 12, 8  # the first NVRTC that can
_LINKER_CACHES = 12, 5  # the first nvJitLink that knows -no-cache
_CCCL = re.compile(rb"<(?:cub|cuda|thrust)/")
_PARAMETER = re.compile(r"\.param\b[^,]*?\.([a-z])(\d+)\s[^,\[]*?([\w$]+)\s*(?:\[(\d+)\]\s*)?(?:,|$)")


def compile_variant(
    sources: Sources,
    macros: Mapping[str, str],
    flags: Sequence[str],
    names: Sequence[str],
    precompile: bool,
    declarations: str = "",
) -> nvrtc.Compiled:
    """Compile with `declarations` and the parameters after NVRTC's own header and the source's opening includes.

    That way a parameter such as T cannot clash with a name in those headers, and CCCL's can be precompiled.
    """
    early, late = split_macros(macros, flags)
    options = (*flags, *definitions(early), *(f"-I{folder}" for folder in header_folders()), "--ptxas-options=-v")
    source, name, head = sources.files[sources.main], sources.main.name, opening_of(sources)
    precompile = precompile and not early and bool(_CCCL.search(head)) and nvrtc.version() >= _PRECOMPILES
    opening = head + (b"\n#pragma nv_hdrstop\n" if precompile else b"\n")
    stand_ins = stand_ins_for(sources)
    text = opening + f"{declarations}\n{late}".encode() + b"#line %d\n" % (head.count(b"\n") + 1) + source[len(head) :]
    with chdir(f"{sources.unpack()}{sources.main.parent}"):  # NVRTC looks for includes in the working folder first
        header = _precompiled(opening, name, options, tuple(stand_ins.items())) if precompile else None
        using = [f"--use-pch={header.name}/pch"] if header else []
        return nvrtc.compile_source(text, name, [*options, *using], names, stand_ins)


@functools.lru_cache(maxsize=1)
def _precompiled(
    opening: bytes, name: str, options: tuple[str, ...], stand_ins: tuple[tuple[str, str], ...]
) -> "tempfile.TemporaryDirectory[str] | None":
    """Return the folder of a precompiled header. Only the process that made one can use it."""
    folder = tempfile.TemporaryDirectory(prefix="truetune-")
    nvrtc.compile_source(opening, name, [*options, f"--create-pch={folder.name}/pch"], (), dict(stand_ins))
    return folder if Path(folder.name, "pch").exists() else None


def artifact_of(compiled: nvrtc.Compiled, entry: str) -> Artifact:
    """Return the cubin with its PTX packed behind it, and the figures that the assembler printed."""
    symbol = compiled.symbols[entry]
    usage = usage_in(report_on(symbol, compiled.log))
    details = {"symbol": symbol, "symbols": dict(compiled.symbols), "cubin_bytes": len(compiled.cubin)}
    ptx = compiled.ptx.decode(errors="replace")
    parameters = _parameters(ptx, symbol)
    details["kinds"] = [kind for _, kind, _ in parameters]
    details["sizes"] = [size for _, _, size in parameters]
    details["by_value"] = [kind == "b" and _holds_no_address(ptx, name) for name, kind, _ in parameters]
    return Artifact(digest(compiled.cubin, symbol), compiled.cubin + zlib.compress(compiled.ptx, 1), usage, details)


def _parameters(ptx: str, symbol: str) -> list[tuple[str, str, int]]:
    """Return each parameter's name, the letter of its PTX type, and its bytes. Drivers before CUDA 12.4 cannot say.

    >>> _parameters(".entry k(.param .u64 .ptr .align 1 a, .param .align 8 .b8 b[24], .param .f32 c)", "k")
    [('a', 'u', 8), ('b', 'b', 24), ('c', 'f', 4)]
    """
    listed = ptx.partition(f".entry {symbol}(")[2].partition(")")[0]
    return [(name, kind, int(bits) // 8 * int(count or 1)) for kind, bits, name, count in _PARAMETER.findall(listed)]


def _holds_no_address(ptx: str, struct: str) -> bool:
    """Return whether a parameter plainly holds no pointer: it is aligned for none, or read only as other things."""
    name = re.escape(struct)
    loads = re.findall(rf"ld\.param\S*\.([a-z]\d+)\s[^;]*\[{name}[+\]]", ptx)
    is_read_as_values = bool(loads) and {"u64", "b64"}.isdisjoint(loads)
    return is_read_as_values or bool(re.search(rf"\.align [124] \.b8 {name}\[", ptx))


def build_twin(artifact: Artifact, threads: int) -> Artifact | None:
    """Return a variant with a deadline inside, for blocks of `threads`. None if it cannot have one."""
    from truetune.backends.cuda.twin import instrument, uses_variables

    ptx = zlib.decompress(artifact.code[artifact.details["cubin_bytes"] :]).decode()
    guarded = instrument(ptx, artifact.details["symbol"], threads)
    target = re.search(r"\.target\s+(\w+)", ptx)
    cubin = _assemble(guarded.encode(), target[1]) if guarded and target else None
    if not cubin:
        return None
    details = {**artifact.details, "cubin_bytes": len(cubin), "has_variables": uses_variables(ptx)}
    return Artifact(digest(cubin), cubin, details=details)


def _assemble(ptx: bytes, target: str) -> bytes | None:
    try:
        from cuda.bindings import nvjitlink

        options = [f"-arch={target}"]
        if nvjitlink.version() >= _LINKER_CACHES:
            options.append("-no-cache")
        handle = nvjitlink.create(len(options), options)
    except Exception:  # without the library there are no twins, and a slow kernel is stopped by killing its worker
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
