"""Two softmaxes for verdict.py, on an input of SOFTMAX_MIB mebibytes."""

import os

import torch

COLUMNS = 4096


def arguments(seed):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = int(os.environ["SOFTMAX_MIB"]) * 2**20 // (4 * COLUMNS)
    return {"x": torch.randn(rows, COLUMNS, device=device, generator=torch.Generator(device).manual_seed(seed))}


def old(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def new(x):
    return torch.softmax(x, -1)
