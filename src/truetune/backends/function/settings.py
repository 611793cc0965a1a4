"""The frameworks' global settings. Each call gets the caller's, whatever an earlier call has left behind."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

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

    @staticmethod
    def current() -> "Settings":
        jax = sys.modules.get("jax")
        variables = {"JAX_ENABLE_X64": str(jax.config.jax_enable_x64)} if jax else {}
        if jax and jax.config.jax_default_matmul_precision:
            variables["JAX_DEFAULT_MATMUL_PRECISION"] = jax.config.jax_default_matmul_precision
        return Settings(_of_torch() if "torch" in sys.modules else {}, variables)

    def key(self, libraries: set[str]) -> object:
        """Return those that matter to a function that uses these libraries."""
        return self.torch if "torch" in libraries else None, self.variables if "jax" in libraries else None

    def before_import(self) -> None:
        """Have JAX share the GPU, and keep what it compiles on disk as the other libraries do."""
        os.environ.update(self.variables, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "jax"))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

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
