"""Command lines with placeholders. They are split before values go in, so a value is always one argument."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truetune.core.errors import InputError

CommandLine = str | Sequence[str | os.PathLike[str]]
BUILD, SCRATCH = "build", "scratch"

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([A-Za-z_]\w*)\}")
_SHELL_WORDS = ("&&", "||", "|", ";", "<", ">", ">>", "2>", "2>&1")


def split(command: CommandLine, what: str) -> list[str]:
    """Return a command's arguments, with their placeholders still in them."""
    if isinstance(command, str):
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise InputError(f"{what} cannot be split into arguments: {str(error).lower()}. Pass a list.") from None
        if for_shell := set(command.split()) & set(words) & set(_SHELL_WORDS):
            raise InputError(
                f"{what} uses {min(for_shell)}, but no shell runs it. Put the steps in a script, and run that."
            )
    else:
        words = [str(word) for word in command] if isinstance(command, Iterable) else []
    if not words:
        raise InputError(f'{what} must be a command such as "./bench --tile {{TILE}}", or a list of arguments.')
    return words


def names_in(templates: Iterable[str]) -> set[str]:
    return {name for template in templates for name in _PLACEHOLDER.findall(template) if name}


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Return a template with values in place of its placeholders. A doubled brace stands for one.

    >>> fill("--tile={TILE} {{x}} {FAST}", {"TILE": "{FAST}", "FAST": True})
    '--tile={FAST} {x} 1'
    """

    def spelt(match: re.Match[str]) -> str:
        value = values[match[1]] if match[1] else match[0][0]
        return str(int(value)) if isinstance(value, bool) else str(value)

    filled = _PLACEHOLDER.sub(spelt, template)
    if "\0" in filled:
        raise InputError(f"{filled!r} holds a null character, which no program can be given. Remove it.")
    return filled
