"""CUDA C++ to machine code. Needs no GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truetune.core.errors import InputError


@dataclass(frozen=True)
class Compiled:
    log: str
    cubin: bytes = b""  # empty if the source did not compile
    ptx: bytes = b""
    symbols: Mapping[str, str] = field(default_factory=dict)  # the mangled name of each expression


def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise InputError(
            f"CUDA kernels need NVRTC ({error}). Install truetune with its extra: truetune[cuda], "
            "or truetune[cuda12] for a CUDA 12 driver."
        ) from None
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def architectures() -> list[int]:
    """Return the compute capabilities that it builds for, such as 90."""
    return list(_library().nvrtcGetSupportedArchs()[1])


def architecture(cc: str) -> str:
    """Return the target with all of a device's features, such as Hopper's `wgmma`.

    >>> architecture("8.6"), architecture("9.0"), architecture("10.0")
    ('sm_86', 'sm_90a', 'sm_100a')
    """
    suffix = "a" if int(cc.partition(".")[0]) >= 9 else ""
    return f"sm_{cc.replace('.', '')}{suffix}"


def compile_source(
    source: bytes, name: str, options: Sequence[str], expressions: Sequence[str] = (), headers: Mapping[str, str] = {}
) -> Compiled:
    nvrtc = _library()
    if version() >= (12, 9):
        options = [*options, "--no-cache"]  # the driver's cache would start the driver in every builder
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    program = nvrtc.nvrtcCreateProgram(source, name.encode(), len(headers), texts, names)[1]

    def fetch(what: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        if buffer:
            getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").replace(b"\0", b"").decode(errors="replace")
        if status:
            return Compiled(log or status.name)
        symbols = {each: nvrtc.nvrtcGetLoweredName(program, each.encode())[1].decode() for each in expressions}
        return Compiled(log, fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), symbols)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
