"""The headers that a kernel may include: CUDA's and CCCL's, and stand-ins for the C library's, which NVRTC lacks."""

import functools
import os
import sys
from pathlib import Path

_STDINT = "".join(
    f"typedef signed {kind} int{bits}_t; typedef unsigned {kind} uint{bits}_t;\n"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
)
_STANDARD = {
    "stdint": (
        _STDINT + "typedef long intptr_t; typedef unsigned long uintptr_t;\n"
        "namespace std { using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::uintptr_t;\n"
        "using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::size_t; }\n",
        {"INT32_MAX": "2147483647", "INT32_MIN": "(-2147483647 - 1)", "UINT32_MAX": "4294967295U"},
    ),
    "limits": ("", {"INT_MAX": "2147483647", "INT_MIN": "(-2147483647 - 1)", "UINT_MAX": "4294967295U"}),
    "float": (
        "",
        {"FLT_MAX": "0x1.fffffep127f", "FLT_MIN": "0x1p-126f", "FLT_EPSILON": "0x1p-23f"}
        | {"DBL_MAX": "0x1.fffffffffffffp1023", "DBL_MIN": "0x1p-1022", "DBL_EPSILON": "0x1p-52"},
    ),
    "math": (
        "",
        {"INFINITY": "__int_as_float(0x7f800000)", "NAN": "__int_as_float(0x7fffffff)", "M_PI": "3.141592653589793"},
    ),
    **{name: ("", {}) for name in ("assert", "stddef", "stdio", "stdlib", "string")},  # NVRTC declares what works
}


def _stand_in(name: str, text: str, macros: dict[str, str]) -> str:
    defined = "".join(f"#ifndef {macro}\n#define {macro} {value}\n#endif\n" for macro, value in macros.items())
    return f"#ifndef TRUETUNE_{name}\n#define TRUETUNE_{name}\n{text}{defined}#endif\n"


STAND_INS = {
    spelling: _stand_in(name, *contents)
    for name, contents in _STANDARD.items()
    for spelling in (f"{name}.h", f"c{name}")
}


@functools.cache
def header_folders() -> list[Path]:
    """Return the include folders of NVIDIA's wheels, then those of a toolkit if there is one."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    roots = [*(Path(each, "nvidia", "cu13") for each in sys.path), Path(toolkit)]
    return [folder for root in roots for folder in (root / "include", root / "include" / "cccl") if folder.is_dir()]


def header_versions() -> list[bytes]:
    """Return the files that change with a release of these headers."""
    markers = ("cuda/std/__cccl/version.h", "cuda_runtime_api.h")
    found = (next((path for folder in header_folders() if (path := folder / name).is_file()), None) for name in markers)
    return [path.read_bytes() for path in found if path]
