"""A torch extension, built for each config, against torch's own operators. It needs nvcc."""

import functools
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

import truetune as tt

SOURCE = Path(__file__).with_name("gated.cu")


@functools.cache
def extension(items):
    name = f"gated_{items}"
    load(name, [str(SOURCE)], extra_cuda_cflags=[f"-DITEMS={items}", f"-DNAME={name}"], is_python_module=False)
    return getattr(torch.ops, name).gated


def gated(x, gate, ITEMS):
    y = torch.empty_like(x)
    extension(ITEMS)(y.data_ptr(), x.data_ptr(), gate.data_ptr(), x.numel(), torch.cuda.current_stream().cuda_stream)
    return y


def arguments(n, seed):
    x, gate = torch.randn(2, n, generator=torch.Generator().manual_seed(seed))
    return {"x": x.cuda(), "gate": gate.cuda()}


job = tt.Job(
    tt.Function({"torch": lambda x, gate: x * torch.sigmoid(gate), "extension": gated}),
    tt.Space({"ITEMS": [1, 4]}),
    workloads={"n": [2**22]},
    check_on={"n": [1001]},
    arguments=arguments,
    name="gated",
)
