"""The headers that a kernel may include: CUDA's and CCCL's, and stand-ins for the host's, which NVRTC lacks."""

import functools
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path

from truetune.devices.cuda import nvrtc
from truetune.toolchain.sources import Sources

_WHEELS = {12: ("cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand")}  # from CUDA 13 on, they share one folder

# CCCL declares these types too, and a 64-bit one must be `long long` to agree with it.
_INTEGERS = {
    f"{prefix}int{bits}_t": f"{sign} {kind}"
    for bits, kind in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"), ("ptr", "long long"))
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
}
_SHORTHANDS = "typedef unsigned int uint; typedef unsigned short ushort; typedef unsigned long ulong;"
_MATH = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor fma "
    "fmax fmin fmod frexp hypot isfinite isinf isnan ldexp lgamma log log10 log1p log2 lrint lround nearbyint pow "
    "remainder rint round signbit sin sinh sqrt tan tanh tgamma trunc"
)
_MIN_AND_MAX = """namespace std {
template <class _T> __device__ constexpr const _T &min(const _T &__a, const _T &__b) { return __b < __a ? __b : __a; }
template <class _T> __device__ constexpr const _T &max(const _T &__a, const _T &__b) { return __a < __b ? __b : __a; }
template <class _T> __device__ constexpr const _T &clamp(const _T &__x, const _T &__low, const _T &__high) {
  return __x < __low ? __low : __high < __x ? __high : __x;
}
}"""
_FROM_CCCL = (
    "array bit complex concepts functional iterator limits numbers numeric optional span tuple type_traits utility"
)
# Device code can use nothing in these, so a header of kernels that includes one needs nothing from it.
_HOST_ONLY = (
    "chrono ctime fstream initializer_list iomanip iostream map memory random sstream stdexcept string vector "
    "cublas_v2.h cublasLt.h sys/time.h time.h unistd.h"
)


def _in_std(names: str) -> str:
    return "namespace std { " + "".join(f"using ::{name}; " for name in names.split()) + "}"


def _if_installed(name: str, then: str = "") -> str:
    return f"#if __has_include(<cuda/std/{name}>)\n#include <cuda/std/{name}>\n{then}\n#endif\n"


def _defined(**macros: str) -> str:
    return "".join(f"#ifndef {macro}\n#define {macro} {value}\n#endif\n" for macro, value in macros.items())


_C_LIBRARY = {
    "stdint": _if_installed("cstdint")
    + "".join(f"typedef {kind} {name};\n" for name, kind in _INTEGERS.items())
    + _defined(INT32_MAX="2147483647", INT32_MIN="(-2147483647 - 1)", UINT32_MAX="4294967295U")
    + _in_std(" ".join(_INTEGERS) + " size_t"),
    "inttypes": "#include <stdint.h>",
    "limits": _if_installed("climits")
    + _defined(INT_MAX="2147483647", INT_MIN="(-2147483647 - 1)", UINT_MAX="4294967295U"),
    "float": _if_installed("cfloat")
    + _defined(FLT_MAX="0x1.fffffep127f", FLT_MIN="0x1p-126f", FLT_EPSILON="0x1p-23f")
    + _defined(DBL_MAX="0x1.fffffffffffffp1023", DBL_MIN="0x1p-1022", DBL_EPSILON="0x1p-52"),
    "math": _defined(INFINITY="__int_as_float(0x7f800000)", NAN="__int_as_float(0x7fffffff)", M_PI="3.141592653589793")
    + _defined(M_E="2.718281828459045", M_LOG2E="1.4426950408889634", M_LN2="0.6931471805599453")
    + _defined(M_SQRT2="1.4142135623730951", M_SQRT1_2="0.7071067811865476", M_2_SQRTPI="1.1283791670955126")
    + _in_std(_MATH),
    "stddef": _in_std("size_t ptrdiff_t"),
    "stdio": _in_std("printf"),
    "stdlib": _in_std("size_t abs"),
    "string": _in_std("memcpy memset"),
    "assert": "",  # NVRTC declares it
    "stdbool": "",
}
_STAND_INS = {
    name: f"#pragma once\n{text}\n"
    for name, text in {
        **{spelling: text for name, text in _C_LIBRARY.items() for spelling in (f"{name}.h", f"c{name}")},
        **{name: _if_installed(name, "namespace std { using namespace ::cuda::std; }") for name in _FROM_CCCL.split()},
        **dict.fromkeys(_HOST_ONLY.split(), ""),
        "algorithm": _MIN_AND_MAX,
        "sys/types.h": _SHORTHANDS,
    }.items()
}


def stand_ins_for(sources: Sources) -> dict[str, str]:
    """Return the stand-ins, without those that would hide a header of the user's such as "math.h"."""
    return {name: text for name, text in _STAND_INS.items() if name not in sources.quoted}


def implicit_types(code: str, macros: Collection[str]) -> str:
    """Return the declarations that nvcc's own includes would give, such as `uint`, unless the code has its own."""
    wanted = []
    for declaration in _SHORTHANDS.split(";")[:-1]:
        name = declaration.split()[-1]
        own = re.search(rf"\btypedef\b[^;]*\b{name}\s*;|\b(?:using|define|struct)\s+{name}\b", code)
        if not own and name not in macros:
            wanted.append(f"{declaration};")
    return "".join(wanted)


def _release_of(folder: Path) -> int | None:
    try:
        found = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", (folder / "cuda_runtime_api.h").read_bytes())
    except OSError:
        return None
    return int(found[1]) // 1000 if found else None


def _toolkit_elsewhere(major: int) -> Path | None:
    """Return the headers of a conda environment, or those beside the system's CUDA libraries.

    cuda.pathfinder is not asked for the wheels' headers, since it prefers CUDA 13's even for an NVRTC of CUDA 12.
    """
    from cuda.pathfinder import find_nvidia_header_directory

    found = find_nvidia_header_directory("cudart")
    return Path(found) if found and _release_of(Path(found)) == major else None


@functools.cache
def header_folders() -> list[Path]:
    """Return the include folders of NVIDIA's wheels, then a toolkit's. Other releases than NVRTC's are left out."""
    major, _ = nvrtc.version()
    wheels = [Path(each, "nvidia", name, "include") for each in sys.path for name in _WHEELS.get(major, [f"cu{major}"])]
    roots = [folder for folder in wheels if folder.is_dir()]
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda", "include")
    if _release_of(toolkit) == major:
        roots.append(toolkit)
    roots = roots or [_toolkit_elsewhere(major) or toolkit]
    return [folder.absolute() for root in roots for folder in (root, root / "cccl") if folder.is_dir()]


def header_versions() -> list[bytes]:
    """Return the files that change with a release of these headers."""
    markers = ("cuda/std/__cccl/version.h", "cuda_runtime_api.h")
    versions = []
    for name in markers:
        if found := [folder / name for folder in header_folders() if (folder / name).is_file()]:
            versions.append(found[0].read_bytes())
    return versions
