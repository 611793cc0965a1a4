"""torch's global switches: how to read each one and how to set it. torch's private names for them are all here."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple

Values = dict[str, Any]  # by the switch's name

_ORDER = "attention.order"
_PLAIN_ORDER = (1, 2, 0, 3)  # of the attention backends: flash, memory-efficient, math, cuDNN
_OWN_ORDERS = _PLAIN_ORDER, (3, 1, 2, 0)  # on some GPUs, torch moves cuDNN to the front at its first attention
_ALWAYS_IN_KEY = ()  # as a switch's `defaults`, so that its value is part of every key


class _Switch(NamedTuple):
    name: str
    defaults: tuple[Any, ...]  # the values that torch starts with, in any release or build
    read: Callable[[], Any]
    write: Callable[[Any], object]


def read_switches() -> Values:
    """Return the switches that this torch has. One that it refuses to read is None."""
    return {switch.name: _value_of(switch) for switch in _switches()}


def chosen_switches() -> Values:
    """Return the switches to hand to another process. The default order of attention backends is left out."""
    values = {name: value for name, value in read_switches().items() if value is not None}
    return {name: value for name, value in values.items() if name != _ORDER or value[:4] != _PLAIN_ORDER}


def moved_by_torch(values: Values) -> Values:
    """Return the switches that torch moves by itself, if they are as it would have them. Those must not be put back."""
    return {_ORDER: values[_ORDER]} if values.get(_ORDER, ())[:4] in _OWN_ORDERS else {}


def without_defaults(values: Values) -> Values:
    """Return the switches that belong in a job's key, so that a new switch in torch or here changes no key."""
    if not values:
        return {}
    defaults = {switch.name: switch.defaults for switch in _switches()}
    moved = moved_by_torch(values)
    return {name: value for name, value in values.items() if value not in defaults[name] and name not in moved}


def write_switches(values: Mapping[str, Any]) -> None:
    """Set the switches that differ. Those of float32 precision go twice, since the older switches overwrite them."""
    precisions = [switch for switch in _switches() if switch.name.startswith("fp32_precision")]
    for switch in (*precisions, *_switches()):
        wanted = values.get(switch.name)
        if wanted is not None and _value_of(switch) != wanted:
            switch.write(wanted)


def float32_precision(on_gpu: bool, operator: str) -> str:
    """Return what a float32 "matmul", "conv" or "rnn" now rounds its operands to: "tf32", "bf16" or "ieee"."""
    torch = sys.modules["torch"]
    backends = torch.backends
    if on_gpu and not backends.cudnn.enabled:  # torch's own convolutions are products
        operator = "matmul"
    if hasattr(backends, "fp32_precision"):
        precision: str = torch._C._get_fp32_precision_getter("cuda" if on_gpu else "mkldnn", operator)
    elif on_gpu:  # before torch 2.9
        precision = "tf32" if (backends.cuda.matmul if operator == "matmul" else backends.cudnn).allow_tf32 else "ieee"
    else:
        precision = "bf16" if operator == "matmul" and torch.get_float32_matmul_precision() == "medium" else "ieee"
    is_used = precision == "tf32" if on_gpu else backends.mkldnn.enabled and _cpu_multiplies_in(precision)
    return precision if is_used else "ieee"


def _cpu_multiplies_in(precision: str) -> bool:
    """On a CPU without the instructions, torch ignores the switch."""
    torch = sys.modules["torch"]
    with suppress(AttributeError):
        if precision == "bf16":
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return precision == "tf32" and torch.cpu._is_amx_fp16_supported()
    return False


def _value_of(switch: _Switch) -> Any:
    try:
        return switch.read()
    except RuntimeError:  # torch refuses to read an older switch that disagrees with its successors
        return None


@cache
def _switches() -> list[_Switch]:
    """Return those that this release of torch has, in the order in which they must be set."""
    torch, present = import_module("torch"), []
    for switch in (*_first(torch), *_precision(torch), *_attention(torch), *_algorithms(torch), *_autocast(torch)):
        with suppress(AttributeError):
            _value_of(switch)
            present.append(switch)
    return present


def _attribute(path: str, defaults: tuple[Any, ...]) -> _Switch:
    """Return the switch that is an attribute of something in `torch.backends`."""
    backends, (owner, _, name) = sys.modules["torch"].backends, path.rpartition(".")
    read = partial(attrgetter(path), backends)
    return _Switch(path, defaults, read, lambda value: setattr(attrgetter(owner)(backends), name, value))


def _functions(name: str, default: Any, owner: Any, getter: str, setter: str) -> _Switch:
    """Return the switch that has a function to read it and one to set it."""
    return _Switch(name, (default,), lambda: getattr(owner, getter)(), lambda value: getattr(owner, setter)(value))


def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _first(torch: Any) -> Iterator[_Switch]:
    """Yield the switches that are in every key, and `matmul_precision`. Stored keys depend on their names and order."""
    yield _Switch(
        "default_dtype",
        _ALWAYS_IN_KEY,
        lambda: _type_name(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    )
    yield _Switch("grad_enabled", _ALWAYS_IN_KEY, torch.is_grad_enabled, torch.set_grad_enabled)
    yield _Switch("num_threads", _ALWAYS_IN_KEY, torch.get_num_threads, torch.set_num_threads)
    yield _Switch(
        "matmul_precision", ("highest",), torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    )
    for path in (
        "cuda.matmul.allow_tf32",
        "cuda.matmul.allow_fp16_reduced_precision_reduction",
        "cuda.matmul.allow_bf16_reduced_precision_reduction",
        "cudnn.allow_tf32",
        "cudnn.benchmark",
        "cudnn.deterministic",
        "cudnn.enabled",
        "mkldnn.enabled",
    ):
        yield _attribute(path, _ALWAYS_IN_KEY)


def _precision(torch: Any) -> Iterator[_Switch]:
    yield _fp32_precision(torch, "generic", "all")
    for backend in ("cuda", "mkldnn"):
        for operator in ("all", "matmul", "conv", "rnn"):
            yield _fp32_precision(torch, backend, operator)
    for kind in ("fp16", "bf16"):
        yield _split_sums(torch.backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction")
    yield _attribute("cuda.matmul.allow_fp16_accumulation", (False,))
    # torch cannot tell whether it flushes tiny floats to zero, but Python's arithmetic shows it.
    yield _Switch("flush_denormal", (False,), lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)


def _fp32_precision(torch: Any, backend: str, operator: str) -> _Switch:
    """Uses torch's private functions, because the public `mkldnn.fp32_precision` reads one switch and sets another."""

    def read() -> Any:
        return torch._C._get_fp32_precision_getter(backend, operator)

    def write(precision: str) -> None:
        # Prefer "none", which inherits from the more general switch. The user's function may yet set that one.
        torch._C._set_fp32_precision_setter(backend, operator, "none")
        if read() != precision:
            torch._C._set_fp32_precision_setter(backend, operator, precision)

    is_cudnns = backend == "cuda" and operator in ("conv", "rnn")
    return _Switch(f"fp32_precision.{backend}.{operator}", ("tf32",) if is_cudnns else ("none", "ieee"), read, write)


def _split_sums(matmul: Any, name: str) -> _Switch:
    """Whether cuBLAS may split a sum can only be set together with the switch of this name."""
    return _Switch(
        f"cuda.matmul.{name}_split_k",
        (True,),
        lambda: getattr(matmul, f"{name}_split_k"),
        lambda allowed: setattr(matmul, name, (getattr(matmul, name), allowed)),
    )


def _attention(torch: Any) -> Iterator[_Switch]:
    cuda, attention = torch.backends.cuda, import_module("torch.nn.attention")
    yield _Switch(
        "attention.flash_implementation",
        ("",),
        lambda: attention.current_flash_attention_impl() or "",
        lambda name: (
            attention.activate_flash_attention_impl(name) if name else attention.restore_flash_attention_impl()
        ),
    )
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        yield _functions(f"attention.{name}", True, cuda, f"{name}_sdp_enabled", f"enable_{name}_sdp")
    yield _functions(
        "attention.overrideable", True, torch._C, "_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"
    )
    yield _functions(
        "attention.half_sums", False, cuda, "fp16_bf16_reduction_math_sdp_allowed", "allow_fp16_bf16_reduction_math_sdp"
    )
    yield _functions("attention.fastpath", True, torch.backends.mha, "get_fastpath_enabled", "set_fastpath_enabled")
    yield _Switch(
        _ORDER,
        (),
        lambda: tuple(torch._C._get_sdp_priority_order()),
        lambda order: torch._C._set_sdp_priority_order(list(order)),
    )


def _algorithms(torch: Any) -> Iterator[_Switch]:
    cuda = torch.backends.cuda
    yield _Switch(
        "deterministic",
        ((False, False),),
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda pair: torch.use_deterministic_algorithms(pair[0], warn_only=pair[1]),
    )
    fill = "deterministic_fill_uninitialized_memory"
    yield _functions(fill, True, torch._C, f"_get_{fill}", f"_set_{fill}")
    yield _attribute("mkldnn.deterministic", (False,))
    yield _attribute("cudnn.benchmark_limit", (10,))
    yield _attribute("cudnn.depthwise_kernel", ("auto",))
    yield _functions("nnpack.enabled", True, torch._C, "_get_nnpack_enabled", "_set_nnpack_enabled")
    yield _preferred("blas", cuda.preferred_blas_library, ("default", "cublas"))
    yield _preferred("linalg", cuda.preferred_linalg_library, ("default",))


def _preferred(name: str, library: Callable[..., Any], defaults: tuple[str, ...]) -> _Switch:
    return _Switch(f"preferred.{name}", defaults, lambda: library().name.lower(), library)


def _autocast(torch: Any) -> Iterator[_Switch]:
    def on(device: str, default_type: str) -> Iterator[_Switch]:
        yield _Switch(
            f"autocast.{device}",
            (False,),
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        yield _Switch(
            f"autocast.{device}.dtype",
            (default_type,),
            lambda: _type_name(torch.get_autocast_dtype(device)),
            lambda name: torch.set_autocast_dtype(device, getattr(torch, name)),
        )

    yield from on("cpu", "bfloat16")
    yield from on("cuda", "float16")
    yield _functions("autocast.cache", True, torch, "is_autocast_cache_enabled", "set_autocast_cache_enabled")
