"""Functions on a GPU that only torch reaches: with the CPU standing in for AMD's, and with NVIDIA's."""

import ctypes

import numpy as np
import pytest
from jobs import cli_json, written

import truetune as tt
from truetune.cases import arrays

torch = pytest.importorskip("torch")

# Every process that runs the job takes the CPU's tensors for ROCm's.
STAND_IN = """
from types import SimpleNamespace
import torch
from truetune.backends.function import through_torch
from truetune.cases import arrays, libraries
from truetune.core.arguments import Origin

class Memory(through_torch.TorchMemory):
    def __init__(self, device):
        self._device, self.on_host = device, False

    def room(self):
        return 2**30

    def allocate_at_edge(self, size, at_end):
        return None

def nothing(*arguments):
    pass

gpu = SimpleNamespace(device_count=lambda: 1, set_device=nothing, synchronize=nothing)
through_torch.torch = SimpleNamespace(**vars(torch) | {"cuda": gpu, "device": lambda *_: torch.device("cpu", 0)})
through_torch.TorchMemory, through_torch.FLUSH_BYTES = Memory, 1024
arrays._DLPACK_ROCM, arrays._DLPACK_GPU, arrays._is_rocm = 1, (1,), lambda: True
arrays.Origin = lambda library, on_gpu, requires_grad: Origin(library, library == "torch", requires_grad)
libraries._poisoned = lambda size, library, on_gpu, poison: torch.full((size,), poison, dtype=torch.uint8)
"""
JOB = """
import torch
import truetune as tt

def op(x, total, HOW):
    assert x.device.type == "{device}" and x.stride() == (1, 16)
    total += x.sum() * (HOW != "skips the update")
    if HOW == "writes its input":
        x[0, 0] = 0
    return dict(y=x + x if HOW != "wrong" else x + x.abs(), empty=x[:0].bfloat16())

def arguments(seed):
    x = torch.randn(32, 16, generator=torch.Generator().manual_seed(seed)).to("{device}").T
    return dict(x=x, total=tt.InOut(torch.ones(4, device="{device}")))

def reference(x, total):
    return dict(y=2 * x, empty=x[:0].bfloat16(), total=total + x.sum())

space = tt.Space(dict(HOW=["right", "wrong", "skips the update", "writes its input"]), default=dict(HOW="right"))
job = tt.Job(tt.Function(op), space, arguments=arguments, reference=reference)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_function_is_checked_and_timed_through_torch(tmp_path, monkeypatch, device):
    if device == "cuda":
        monkeypatch.setenv("TRUETUNE_TIMER", "events")
    written(tmp_path / "job.py", (STAND_IN if device == "cpu" else "") + JOB.format(device=device))

    result = cli_json("tune", "job.py", cwd=tmp_path)

    found = {trial["config"]["HOW"]: trial["status"] for trial in result["trials"]}
    assert found == {"right": "ok", "wrong": "wrong", "skips the update": "wrong", "writes its input": "modified_input"}
    assert result["verified"] == "reference"
    assert result["device"] == (torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter")


def test_an_array_on_an_amd_gpu_says_what_it_needs():
    class OnAmd:
        def __dlpack__(self):
            capsule = np.ones(4).__dlpack__()
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            arrays._DLTensor.from_address(address).device_type = 10
            return capsule

    with pytest.raises(tt.InputError, match=r"x is on an AMD GPU.*torch's ROCm build"):
        arrays.to_host(OnAmd(), "x")
