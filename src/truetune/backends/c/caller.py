"""The function that calls a kernel from an array of pointers. The compiler checks and converts each argument."""

from collections.abc import Sequence

from truetune.backends.c.returned import DECLARATIONS
from truetune.backends.entry import ENTRY, IGNORE_WARNINGS, PLACE, PREAMBLE, passed
from truetune.core.arguments import Parameter


def caller(source: str, entry: str, parameters: Sequence[Parameter], returns: bool = False) -> str:
    """Return a translation unit that includes the kernel's source and exports `ENTRY`.

    With `returns`, the pointer after the arguments' is to a `Slot` for the function's value.
    """
    arguments = ", ".join(passed(parameter, f"truetune_arguments[{i}]") for i, parameter in enumerate(parameters))
    call, declarations = f"{entry}({arguments})", ""
    body = f"(void)truetune_arguments; {call};"
    if returns:
        body = f"TRUETUNE_KEEP(truetune_arguments[{len(parameters)}], {call})"
        declarations = f'#line 1 "{PLACE}"\n{IGNORE_WARNINGS}\n{DECLARATIONS}'
    return f'#include "{source}"\n{declarations}{PREAMBLE}void {ENTRY}(void **truetune_arguments) {{ {body} }}\n'
