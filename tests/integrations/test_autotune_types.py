"""The decorator on tensors of narrow and packed types."""

import ml_dtypes
import numpy as np
import pytest
from triton_kernels import DEVICE, N, configs, tl, torch, triton

import truetune as tt

pytestmark = pytest.mark.usefixtures("kernel_db")


@triton.jit
def copy_bytes(out, x, EVERY: tl.constexpr):
    """Moves one byte in every so many up by a step, or none."""
    i = tl.arange(0, 1024)
    value = tl.load(x + i)
    if EVERY:
        value += (i % EVERY == 0).to(tl.uint8)
    tl.store(out + i, value)


@pytest.mark.parametrize(
    ("name", "every", "agrees"),
    [
        ("float8_e4m3fnuz", 128, True),
        ("float8_e4m3fnuz", 1, False),  # a step in every element is a bias
        ("float8_e8m0fnu", 128, True),
        ("float8_e8m0fnu", 1, False),
        ("float4_e2m1fn_x2", 128, False),
    ],
)
def test_an_output_is_compared_as_its_type_asks(name, every, agrees):
    bits = torch.randint(100, 120, (N,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    written = torch.zeros_like(bits)
    out, x = (triton.reinterpret(each.view(getattr(torch, name)), tl.uint8) for each in (written, bits))
    kernel = tt.autotune(configs("EVERY", 0, every), key=[], strict=True)(copy_bytes)

    if agrees:
        kernel[(1,)](out, x)
        assert ((written - bits) <= 1).all()
    else:
        with pytest.raises(tt.TuningError, match=r"elements of out differ|too large"):
            kernel[(1,)](out, x)


def test_a_tensor_that_triton_cannot_take_is_refused_with_the_way_out():
    kernel = tt.autotune(configs("EVERY", 0, 1), key=[])(copy_bytes)
    out = torch.zeros(N, dtype=torch.uint8, device=DEVICE)

    with pytest.raises(tt.InputError, match=r"argument 2 is a sparse tensor\. Use its indices and values"):
        kernel[(1,)](out, out.to_sparse())
    with pytest.raises(tt.TuningError, match=r"takes no tensor of type bits8\. Pass its bits"):
        kernel[(1,)](out, torch.ones_like(out).view(torch.bits8))


def test_a_job_with_an_array_of_a_type_that_torch_lacks_is_refused():
    x = np.ones(N, ml_dtypes.float8_e3m4)
    arguments = {"out": tt.Out(np.zeros(N, np.uint8)), "x": x}
    job = tt.Job(tt.TritonKernel(copy_bytes, grid=(1,)), tt.Space({"EVERY": [0]}), arguments=arguments)

    with pytest.raises(tt.InputError, match="x has the type float8_e3m4, which torch lacks"):
        tt.tune(job)


@triton.jit
def shifted(out, by: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, 16), tl.arange(0, 16) + by)


def test_a_check_on_0_does_not_stand_for_one_on_false():
    seen = set()

    def reference(by):
        seen.add(repr(by))
        return {"out": torch.arange(16.0, device=DEVICE) + by}

    kernel = tt.autotune(configs("BLOCK", 1, 2), key=[], reference=reference)(shifted)
    for by in 0, False:
        kernel[(1,)](torch.zeros(16, device=DEVICE), by)

    assert seen == {"0", "False"}
