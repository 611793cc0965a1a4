"""The pieces of a generated function that calls a kernel from an array of pointers."""

from truetune.core.arguments import Parameter, Role
from truetune.core.errors import InputError

ENTRY = "truetune_entry"
PLACE = "<the job's arguments>"  # the file name that a compiler reports for errors in the generated call

_SCALARS = {"float32": "float", "float64": "double", "float": "double", "int": "long long", "bool": "unsigned char"}
_SCALARS |= {f"{sign}int{bits}": f"__{sign.upper()}INT{bits}_TYPE__" for sign in ("", "u") for bits in (8, 16, 32, 64)}
# The user's -Werror is meant for the user's code.
_QUIET = ("missing-declarations", "conversion", "sign-conversion", "float-conversion", "cast-align", "unused-result")
IGNORE_WARNINGS = "\n".join(f'#pragma GCC diagnostic ignored "-W{name}"' for name in _QUIET)
PREAMBLE = f"""
#line 1 "{PLACE}"
{IGNORE_WARNINGS}
#ifdef __cplusplus
#pragma GCC diagnostic ignored "-Wold-style-cast"
struct truetune_pointer {{
  void *truetune_address;
  template <class truetune_type> operator truetune_type *() const {{ return (truetune_type *)truetune_address; }}
}};
#define TRUETUNE_POINTER(truetune_address) truetune_pointer{{truetune_address}}
extern "C"
#else
#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#define TRUETUNE_POINTER(truetune_address) truetune_address
#endif
__attribute__((visibility("default")))
"""


def passed(parameter: Parameter, slot: str) -> str:
    """Return the expression that reads an argument from its slot."""
    if parameter.role is Role.CONSTANT:
        raise InputError(f"the argument {parameter.name} is a tt.Constant, which only CUDA kernels take.")
    if parameter.role or parameter.dtype == "NoneType":
        return f"TRUETUNE_POINTER({slot})"
    if parameter.dtype not in _SCALARS:
        raise InputError(f"the argument {parameter.name} is a {parameter.dtype} scalar. Pass it in an array.")
    return f"*({_SCALARS[parameter.dtype]} *){slot}"
