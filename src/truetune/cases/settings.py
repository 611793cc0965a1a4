"""The frameworks' global settings. Each call starts from the caller's, whatever another function has left behind."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

from truetune.cases import torch_switches
from truetune.cases.generators import seed_for_call
from truetune.core.paths import cache_folder
from truetune.core.users_code import users_modules
from truetune.keys.reach import Reach

_JAX_DEFAULTS = {  # of the options that change what JAX computes, or how. No others are sent to workers
    "jax_enable_x64": None,  # so that it is always in the key
    "jax_default_matmul_precision": None,
    "jax_allow_f16_reductions": True,
    "jax_explicit_x64_dtypes": "warn",
    "jax_numpy_dtype_promotion": "standard",
    "jax_numpy_rank_promotion": "allow",
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_random_seed_offset": 0,
    "jax_high_dynamic_range_gumbel": False,
    "jax_softmax_custom_jvp": False,
    "jax_disable_jit": False,
    "jax_disable_most_optimizations": False,
    "jax_optimization_level": "UNKNOWN",
    "jax_exec_time_optimization_effort": 0.0,
    "jax_memory_fitting_level": "O2",
    "jax_memory_fitting_effort": 0.0,
}


@dataclass
class Settings:
    torch: dict[str, Any] = field(default_factory=dict)  # empty if the caller has not imported it
    jax: dict[str, Any] = field(default_factory=dict)  # likewise
    libraries: Collection[str] = ()  # those that the function or its arrays are known to use
    imports: list[str] = field(default_factory=list)  # modules and shared libraries that may add to `torch.ops`
    operators: str = ""  # a hash of those
    job: str = ""  # a hash of the job's code, or empty if no builder compiles for it
    # The settings as a worker first found them. They stand in for any that the caller did not give.
    _first_torch: dict[str, Any] = field(default_factory=dict, init=False)
    _first_jax: dict[str, Any] = field(default_factory=dict, init=False)

    @staticmethod
    def current(names: Collection[str], libraries: Collection[str]) -> "Settings":
        """Return this process's settings, for a function whose code reads `names` and uses `libraries`."""
        settings = Settings(libraries=sorted(libraries))
        if "jax" in sys.modules:
            settings.jax = {name: value for name, value in jax_options().items() if name in _JAX_DEFAULTS}
        if "torch" in sys.modules:
            settings.torch = torch_switches.chosen_switches()
        if settings.torch and "ops" in names:
            modules = users_modules() | {name: sys.modules[name] for name in sorted(names) if name in sys.modules}
            shared = sorted(sys.modules["torch"].ops.loaded_libraries)
            settings.imports, settings.operators = [*modules, *shared], Reach([modules, shared]).fingerprint
        return settings

    def __setstate__(self, state: dict[str, Any]) -> None:
        """JAX must be ready as soon as the settings arrive, because loading one of its arrays starts it."""
        vars(self).update(state)
        os.environ.update(self._jax_variables(), XLA_PYTHON_CLIENT_PREALLOCATE="false")  # it must share the GPU
        folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "jax"))
        least_s = os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        if "jax" in sys.modules:  # it reads the variables only when it is imported
            cache = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": float(least_s)}
            set_in_jax(self.jax | cache)

    def numba_folder(self, build: str) -> Path | None:
        return cache_folder() / "numba" / self.job / build if self.job else None

    def key(self) -> object:
        """Return the settings that matter to the function, for the job's key."""
        of_torch = "torch" in self.libraries and (torch_switches.without_defaults(self.torch), self.operators)
        return of_torch, "jax" in self.libraries and self._jax_variables()

    def _jax_variables(self) -> dict[str, str]:
        """Return the options that are not JAX's defaults, as the environment variables that set them."""
        changed = (name for name, default in _JAX_DEFAULTS.items() if self.jax.get(name, default) != default)
        return {name.upper(): str(self.jax[name]) for name in changed}

    def load_operators(self) -> None:
        """Give torch the caller's own operators."""
        for name in self.imports:
            with suppress(Exception):  # the function may not need it
                if os.sep in name:
                    import_module("torch").ops.load_library(name)
                else:
                    import_module(name)

    def apply(self) -> None:
        """Apply the settings and seed the generators. A framework that the function imports late is imported first."""
        for name in ("torch", "jax", "cupy"):
            if name in self.libraries and name not in sys.modules:
                with suppress(ImportError):  # the function may not need it
                    import_module(name)
        if "jax" in sys.modules:
            self._first_jax = jax_options() | self._first_jax
            set_in_jax(self._first_jax | self.jax)
        if "torch" in sys.modules:
            self._apply_to_torch()
        seed_for_call()

    def _apply_to_torch(self) -> None:
        torch, now = sys.modules["torch"], torch_switches.read_switches()
        self._first_torch = (self._first_torch or now) | torch_switches.moved_by_torch(now)
        if (wanted := self._first_torch | self.torch) != now:
            torch_switches.write_switches(wanted)
        torch.clear_autocast_cache()  # it would keep the casts of an earlier call's weights
        if torch.cuda.is_initialized():
            torch.cuda.set_stream(torch.cuda.default_stream())


def jax_options() -> dict[str, Any]:
    """Return all of JAX's options. A choice from an enum comes as the text that sets it."""
    options = sys.modules["jax"].config.values.items()
    return {name: value.name.lower() if isinstance(value, Enum) else value for name, value in options}


def set_in_jax(options: dict[str, Any]) -> None:
    for name, value in jax_options().items():
        if options.get(name, value) != value:
            sys.modules["jax"].config.update(name, options[name])
