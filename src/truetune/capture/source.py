"""A Triton kernel with all that it calls and reads, as a module that imports nothing of the program's."""

import ast
import math
import sys
from contextlib import suppress
from itertools import count
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from truetune.core.users_code import is_device_function
from truetune.keys.digest import digest
from truetune.toolchain.triton.internals import compiler_identity, decorator_of, interpreting, source_of

_HEADER = "import triton\nimport triton.language as tl"


class NotCapturable(Exception):
    """A kernel or a launch cannot be saved. The message says why, as in "it takes a function as an argument"."""


def standalone_source(kernel: Any) -> str:
    """Return the module's text. It does not depend on the kernel's comments, or on its place in its file."""
    module = _Module()
    module.name_of(kernel, kernel.fn.__name__)
    head = "\n".join([_HEADER, *module.imports])
    return "\n\n\n".join(filter(None, [head, "\n".join(module.constants), *module.functions])) + "\n"


def source_hash(source: str) -> str:
    """Return what a pick names its kernel by: that text, Triton, and Triton's settings."""
    return digest(source, triton.__version__ if interpreting() else compiler_identity())


class _Module:
    """The text of the module that is being written."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.constants: list[str] = []
        self.functions: list[str] = []  # each comes after those that it calls
        self._values: dict[str, Any] = {"triton": triton, "tl": tl}

    def name_of(self, value: Any, wanted: str) -> str:
        """Define a value, and return its name. That is `wanted`, unless another file used it for something else."""
        names = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
        name = next(each for each in names if self._values.get(each, value) is value)
        if name in self._values:
            return name
        self._values[name] = value
        if statement := _import_of(value):
            self.imports.append(f"{statement} as {name}")
        elif is_device_function(value):
            self.functions.append(self._function(value, name))
        elif text := _expression(value):
            self.constants.append(f"{name} = {text}")
        else:
            raise NotCapturable(f"it uses {wanted}, which is neither a plain value nor a Triton function")
        return name

    def _function(self, function: Any, name: str) -> str:
        if not (decorator := decorator_of(function)):
            raise NotCapturable("it is written in Gluon")
        tree = ast.parse(source_of(function)).body[0]
        assert isinstance(tree, ast.FunctionDef)
        tree.name, tree.decorator_list = name, []
        return f"@{decorator}\n{ast.unparse(_Renamer(self, _outer_names(function.fn, tree)).visit(tree))}"


class _Renamer(ast.NodeTransformer):
    """Has the module define each outer name that a function reads, and renames it as the module does."""

    def __init__(self, module: _Module, outer: dict[str, Any]) -> None:
        self._module, self._outer = module, outer

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Name(self._module.name_of(self._outer[node.id], node.id)) if node.id in self._outer else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """`helpers.exp` becomes `helpers_exp`, since the program's own modules are not imported."""
        first, *rest = path = ast.unparse(node).split(".")
        if first not in self._outer or not all(each.isidentifier() for each in path):
            return self.generic_visit(node)
        value, wanted = self._outer[first], first
        while rest and not _can_be_defined(value) and hasattr(value, rest[0]):
            value, wanted = getattr(value, rest[0]), f"{wanted}_{rest.pop(0)}"
        return ast.parse(".".join([self._module.name_of(value, wanted), *rest]), mode="eval").body


def _outer_names(function: Any, tree: ast.FunctionDef) -> dict[str, Any]:
    found = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not yet assigned
            found[name] = cell.cell_contents
    own = {each.arg for each in ast.walk(tree) if isinstance(each, ast.arg)}
    own |= {each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    return {name: value for name, value in found.items() if name not in own}


def _can_be_defined(value: Any) -> bool:
    return bool(_import_of(value) or is_device_function(value) or _expression(value))


def _import_of(value: Any) -> str | None:
    """Return the statement that imports a module, class or function of Triton's or of the standard library."""
    if isinstance(value, ModuleType):
        return f"import {value.__name__}" if _is_always_there(value.__name__) else None
    named = value.fn if is_device_function(value) else value
    module, name = getattr(named, "__module__", None), getattr(named, "__name__", None)
    if isinstance(module, str) and isinstance(name, str) and _is_always_there(module):
        return f"from {module} import {name}" if hasattr(sys.modules.get(module), name) else None
    return None


def _is_always_there(module: str) -> bool:
    return module.partition(".")[0] in {"triton", *sys.stdlib_module_names}


def _expression(value: Any) -> str | None:
    """Return a plain value as Python.

    >>> _expression((tl.constexpr(-math.inf), tl.float16, "a"))
    "(tl.constexpr(float('-inf')), tl.float16, 'a',)"
    """
    if isinstance(value, tl.constexpr):
        inner = _expression(value.value)
        return inner and f"tl.constexpr({inner})"
    if isinstance(value, tl.dtype):
        return next((f"tl.{name}" for name, each in vars(tl).items() if each is value), None)
    if type(value) is tuple:
        items = [_expression(each) for each in value]
        return None if None in items else f"({' '.join(f'{each},' for each in items)})"
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value) if value is None or type(value) in (bool, int, float, str) else None
