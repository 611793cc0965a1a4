"""Arrays of any framework as data to hash."""

import hashlib
import sys
from typing import Any

_PART = 2**22  # words that a GPU sums at once. Its temporary arrays take 32 MiB each
_ODD = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9  # multipliers that spread each bit over all 64


def contents_of(value: Any) -> tuple[str, tuple[int, ...], str] | None:
    """Return an array's type, shape and a hash of its values. Return None if it is not plain elements in memory."""
    numpy, torch, jax, cupy = map(sys.modules.get, ("numpy", "torch", "jax", "cupy"))
    if numpy and (type(value) in (numpy.ndarray, numpy.memmap) or isinstance(value, numpy.generic)):
        return None if value.dtype.hasobject else (str(value.dtype), value.shape, _hashed(value))
    try:
        if torch and isinstance(value, torch.Tensor):
            return str(value.dtype), tuple(value.shape), _of_tensor(value)
        if numpy and jax and isinstance(value, jax.Array):
            return contents_of(numpy.asarray(value))
        if cupy and isinstance(value, cupy.ndarray):
            return contents_of(value.get())
    except Exception:  # a sparse or quantized tensor, say
        return None
    return None


def _hashed(values: Any) -> str:
    return hashlib.sha256(values.ravel().view("uint8").data if values.nbytes else b"").hexdigest()


def _of_tensor(value: Any) -> str:
    torch = sys.modules["torch"]
    if value.is_quantized:
        raise TypeError("its scales are not in its bytes")
    flat = torch.Tensor.detach(value).resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    return checksum(data) if data.is_cuda else _hashed(data.cpu().numpy())


def checksum(data: Any) -> str:
    """Return a hash of a flat tensor of bytes. It is worked out on the tensor's device, so no byte reaches the host."""
    torch, sums = sys.modules["torch"], []
    for part in data.split(8 * _PART):
        padded = torch.cat([part, part.new_zeros(8 - len(part) % 8)])  # a copy, and so aligned
        words = padded.view(torch.int64)
        words += torch.arange(len(words), device=words.device) * _ODD[0]
        for multiplier in _ODD:
            words ^= (words >> 32) & 0xFFFFFFFF
            words *= multiplier
        words ^= (words >> 32) & 0xFFFFFFFF
        sums.append(words.sum())
    return str(torch.stack(sums).tolist())
