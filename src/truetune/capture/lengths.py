"""Lengths that a kernel reads from a tensor: one for each request, or the starts of requests that follow each other."""

from typing import Any

import numpy as np
import torch


def _are_starts(values: Any) -> bool:
    return bool((np.diff(values) >= 0).all() and values[0] != values[-1])


def _on_host(tensor: Any) -> Any:
    is_index = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.int16, torch.int32, torch.int64)
    return tensor.cpu().numpy().ravel().astype(np.int64) if is_index and tensor.numel() else np.zeros(1, np.int64)


def longest_in(tensor: Any) -> int:
    """Return the greatest length. Lengths that happen to rise are taken for starts, which gives too little.

    >>> longest_in(torch.tensor([9, 4, 7])), longest_in(torch.tensor([0, 9, 13, 20]))
    (9, 9)
    """
    values = _on_host(tensor)
    return max(0, int((np.diff(values) if _are_starts(values) else values).max()))


def shorten(tensor: Any, seed: int) -> None:
    """Cut each length to a random part of itself, so that blocks end raggedly. A larger seed gives shorter ones."""
    values = _on_host(tensor)
    if values.min() < 0 or not values.any() or not tensor.is_contiguous():
        return
    lengths = np.diff(values) if _are_starts(values) else values
    cut = np.ceil(lengths * (1 - np.random.default_rng(seed).random(len(lengths))) ** (2 * seed - 1)).astype(np.int64)
    if _are_starts(values):
        cut = values[0] + np.concatenate([[0], np.cumsum(cut)])
    tensor.copy_(torch.from_numpy(cut).view(tensor.shape))
