"""The function that calls a kernel from an array of pointers. The compiler checks and converts each argument."""

from collections.abc import Sequence

from truetune.backends.c.returned import DECLARATIONS
from truetune.core.arguments import Parameter, Role
from truetune.core.errors import InputError

ENTRY = "truetune_entry"
PLACE = "<the job's arguments>"

_SCALARS = {"float32": "float", "float64": "double", "float": "double", "int": "long long", "bool": "unsigned char"}
_SCALARS |= {f"{sign}int{bits}": f"__{sign.upper()}INT{bits}_TYPE__" for sign in ("", "u") for bits in (8, 16, 32, 64)}
# The user's -Werror is meant for the user's code.
_QUIET = ("missing-declarations", "conversion", "sign-conversion", "float-conversion", "cast-align", "unused-result")
_IGNORED = "\n".join(f'#pragma GCC diagnostic ignored "-W{name}"' for name in _QUIET)
PREAMBLE = f"""
#line 1 "{PLACE}"
{_IGNORED}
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


def caller(source: str, entry: str, parameters: Sequence[Parameter], returns: bool = False) -> str:
    """Return a translation unit that includes the kernel's source and exports `ENTRY`.

    With `returns`, the pointer after the arguments' is to a `Slot` for the function's value.
    """
    arguments = ", ".join(passed(parameter, f"truetune_arguments[{i}]") for i, parameter in enumerate(parameters))
    call, declarations = f"{entry}({arguments})", ""
    body = f"(void)truetune_arguments; {call};"
    if returns:
        body = f"TRUETUNE_KEEP(truetune_arguments[{len(parameters)}], {call})"
        declarations = f'#line 1 "{PLACE}"\n{_IGNORED}\n{DECLARATIONS}'
    return f'#include "{source}"\n{declarations}{PREAMBLE}void {ENTRY}(void **truetune_arguments) {{ {body} }}\n'


def passed(parameter: Parameter, slot: str) -> str:
    """Return the expression that reads an argument from its slot."""
    if parameter.role is Role.CONSTANT:
        raise InputError(f"the argument {parameter.name} is a tt.Constant, which only CUDA kernels take.")
    if parameter.role or parameter.dtype == "NoneType":
        return f"TRUETUNE_POINTER({slot})"
    if parameter.dtype not in _SCALARS:
        raise InputError(f"the argument {parameter.name} is a {parameter.dtype} scalar. Pass it in an array.")
    return f"*({_SCALARS[parameter.dtype]} *){slot}"
