"""The frameworks' global settings. Each call gets the caller's, whatever an earlier call has left behind."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from truetune.backends.function.reach import Reach, users_modules
from truetune.core.paths import cache_folder

_SWITCHES = (  # attributes of `torch.backends`
    "cuda.matmul.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.allow_tf32",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.enabled",
    "mkldnn.enabled",
)


@dataclass
class Settings:
    torch: dict[str, Any] = field(default_factory=dict)  # empty if the caller has not imported it
    variables: dict[str, str] = field(default_factory=dict)
    imports: list[str] = field(default_factory=list)  # modules and shared libraries that may add to `torch.ops`
    operators: str = ""  # a hash of those
    job: str = ""  # a hash of the job's code, or empty if no builder compiles for it

    @staticmethod
    def current(names: Collection[str]) -> "Settings":
        """`names` are those that the function's code reads."""
        jax = sys.modules.get("jax")
        variables = {"JAX_ENABLE_X64": str(jax.config.jax_enable_x64)} if jax else {}
        if jax and jax.config.jax_default_matmul_precision:
            variables["JAX_DEFAULT_MATMUL_PRECISION"] = jax.config.jax_default_matmul_precision
        settings = Settings(_of_torch() if "torch" in sys.modules else {}, variables)
        if settings.torch and "ops" in names:
            modules = users_modules() | {name: sys.modules[name] for name in sorted(names) if name in sys.modules}
            libraries = sorted(sys.modules["torch"].ops.loaded_libraries)
            settings.imports, settings.operators = [*modules, *libraries], Reach([modules, libraries]).fingerprint
        return settings

    def numba_folder(self, build: str) -> Path | None:
        return cache_folder() / "numba" / self.job / build if self.job else None

    def key(self, libraries: set[str]) -> object:
        """Return those that matter to a function that uses these libraries."""
        return "torch" in libraries and (self.torch, self.operators), "jax" in libraries and self.variables

    def before_import(self) -> None:
        """Have JAX share the GPU and keep its compiles on disk, and give torch the caller's own operators."""
        os.environ.update(self.variables, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "jax"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        for name in self.imports:
            with suppress(Exception):  # the function may not need it
                import_module("torch").ops.load_library(name) if os.sep in name else import_module(name)

    def apply(self) -> None:
        if (torch := sys.modules.get("torch")) is None:
            return
        now = _of_torch()
        self.torch = self.torch or now
        for name, value in self.torch.items():
            if now.get(name) != value:
                _set_in_torch(name, value)
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.set_stream(torch.cuda.default_stream())
            torch.cuda.manual_seed(0)


def _owner(switch: str) -> tuple[Any, str]:
    owner, (*path, name) = sys.modules["torch"].backends, switch.split(".")
    for each in path:
        owner = getattr(owner, each)
    return owner, name


def _of_torch() -> dict[str, Any]:
    torch = sys.modules["torch"]
    found = {
        "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "grad_enabled": torch.is_grad_enabled(),
        "num_threads": torch.get_num_threads(),
    }
    for switch in _SWITCHES:
        with suppress(RuntimeError):  # torch refuses to read a switch once its successor has been used
            found[switch] = getattr(*_owner(switch))
    return found


def _set_in_torch(name: str, value: Any) -> None:
    torch = sys.modules["torch"]
    if name in _SWITCHES:
        setattr(*_owner(name), value)
    else:
        getattr(torch, f"set_{name}")(getattr(torch, value) if name == "default_dtype" else value)
