"""The inputs of a definition's workload, drawn from the distributions that its project uses."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truetune.core.errors import InputError, suggest
from truetune.formats.problems.definition import Definition, Tensor
from truetune.formats.problems.workloads import ProblemWorkload, Project, Stored
from truetune.workers import reads

# SOL-ExecBench tells from an input's name, or else from its description, what kind of values it should have.
_NORM_SCALE = re.compile(r".*norm\d*_weight")
_NORM_SHIFT = re.compile(r".*norm\d*_bias")
_MATRIX = re.compile(r"(weight|.*_(weights?|projs?|weight_matrix))\d*")
_POSITIVE = re.compile(r"(.*_)?(rstd|std|var)\d*|variance\d*|.*_variance")
_ROTATIONS = {name: kind for kind in ("cos", "sin") for name in (kind, f"{kind}_cached", f"rope_{kind}")}
_DECAYS = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_BINARY_MASKS = "x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask"
_SAYS_BINARY = "binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked"
_PROBABILITIES = "attn_weights", "attention_weights", "routing_weights"

_FP4_MIDPOINTS = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0  # between its values, for rounding


def device_for_problems() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def inputs_of(definition: Definition, workload: ProblemWorkload, make: Callable[..., Any] | None) -> dict[str, Any]:
    """`make` is the definition's function for custom inputs. The global generator gives the random ones."""
    device = torch.device(device_for_problems())
    custom = make({**workload.axes, **workload.scalars}, device) if make and workload.custom else {}
    inputs: dict[str, Any] = {}
    for name, tensor in definition.inputs.items():
        if name in workload.scalars:
            inputs[name] = workload.scalars[name]
        elif name in workload.stored:
            inputs[name] = _stored(name, workload.stored[name], tensor, workload.axes).to(device)
        elif name in workload.custom:
            if not isinstance(custom, Mapping) or name not in custom:
                raise InputError(f"{definition.custom_inputs} must return a dictionary that has {name}.")
            inputs[name] = custom[name].to(device) if isinstance(custom[name], torch.Tensor) else custom[name]
        else:
            with device:
                inputs[name] = _drawn(name, definition, workload)
    return inputs


def outputs_to_fill(definition: Definition, workload: ProblemWorkload) -> dict[str, Any]:
    """SOL-ExecBench passes outputs that hold zeros. FlashInfer promises nothing, so there they hold NaN or -1."""
    outputs = {}
    for name, tensor in definition.outputs.items():
        output = torch.empty(tensor.extents(workload.axes), dtype=_type(tensor), device=device_for_problems())
        outputs[name] = filled(output, 0) if workload.project is Project.SOL else poisoned(output)
    return outputs


def filled(tensor: Any, byte: int) -> Any:
    tensor.untyped_storage().fill_(byte)
    return tensor


def poisoned(tensor: Any) -> Any:
    return filled(tensor, 1 if tensor.dtype is torch.bool else 0xFF)


def _type(tensor: Tensor) -> Any:
    return getattr(torch, tensor.dtype)


def _stored(name: str, stored: Stored, tensor: Tensor, axes: Mapping[str, int]) -> Any:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise InputError(f"reading {stored.path} needs safetensors. Install truetune[problems].") from None
    reads.note(stored.path)  # Python does not see it opened
    try:
        with safe_open(stored.path, "pt") as file:
            if stored.key not in (keys := file.keys()):
                raise InputError(f"{stored.path} has no tensor {stored.key}. {suggest(stored.key, keys)}")
            found = file.get_tensor(stored.key).clone()
    except SafetensorError as error:
        raise InputError(f"{stored.path} cannot be read ({error}). If Git LFS keeps it, run git lfs pull.") from None
    if (found.dtype, tuple(found.shape)) != (_type(tensor), tensor.extents(axes)):
        has, wanted = f"{found.dtype}{list(found.shape)}", f"{_type(tensor)}{list(tensor.extents(axes))}"
        raise InputError(f"{stored.key} in {stored.path} is {has}, but the input {name} is {wanted}.")
    return found


def _drawn(name: str, definition: Definition, workload: ProblemWorkload) -> Any:
    tensor = definition.inputs[name]
    shape, dtype = tensor.extents(workload.axes), _type(tensor)
    if tensor.shape is None:
        return _plain(shape, dtype).item()
    if definition.op_type == "sampling" and name == "probs":
        return _plain(shape, dtype).softmax(-1)
    if workload.project is Project.SOL and dtype.is_floating_point and dtype.itemsize > 1:
        return _by_name(name, tensor.description.lower(), shape, dtype)
    return _plain(shape, dtype)


def _plain(shape: tuple[int, ...], dtype: Any) -> Any:
    if dtype is torch.bool:
        return torch.randint(2, shape, dtype=dtype)
    if not dtype.is_floating_point:
        bound = 128 if dtype is torch.int8 else 1024
        return torch.randint(-bound, bound, shape, dtype=dtype)
    if dtype.itemsize > 1:
        return torch.randn(shape, dtype=dtype)
    normal = torch.randn(shape, dtype=torch.float32)
    if dtype is not torch.float4_e2m1fn_x2:
        return normal.clamp(-2, 2).to(dtype)
    codes = (torch.bucketize(normal.abs(), torch.tensor(_FP4_MIDPOINTS)) + 8 * (normal < 0)).to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(dtype)  # two in a byte, which halves the last axis


def _by_name(name: str, description: str, shape: tuple[int, ...], dtype: Any) -> Any:
    if _NORM_SCALE.fullmatch(name):
        return torch.ones(shape, dtype=dtype)
    if _NORM_SHIFT.fullmatch(name):
        return torch.zeros(shape, dtype=dtype)
    is_causal = name in ("attention_mask", "causal_mask") or (
        "attention mask" in description and "causal" in description
    )
    if is_causal and len(shape) > 1 and shape[-1] == shape[-2]:
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)
    if name in _BINARY_MASKS or (name.endswith("_mask") and any(each in description for each in _SAYS_BINARY)):
        return torch.randint(2, shape).to(dtype)
    if name in _ROTATIONS:
        return getattr(torch, _ROTATIONS[name])(torch.randn(shape).clamp(-math.pi, math.pi)).to(dtype)
    if _POSITIVE.fullmatch(name):
        return _plain(shape, dtype).abs() + 0.1
    if name in _DECAYS:
        decay = torch.empty(shape, dtype=dtype).uniform_(*_DECAYS[name])
        return decay.cumsum(-1) if name == "A_cumsum" else decay
    if name in _PROBABILITIES or ("softmax" in description and "output" in description):
        return torch.randn(shape).softmax(-1).to(dtype)
    if _MATRIX.fullmatch(name) and len(shape) > 1:
        return _plain(shape, dtype) / math.sqrt(shape[-1])
    return _plain(shape, dtype)
