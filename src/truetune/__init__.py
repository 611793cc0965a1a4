"""Find the fastest correct setting of a kernel's parameters, and prove it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truetune.model.errors import InputError
from truetune.model.space import Space

__version__ = "0.1.0"
