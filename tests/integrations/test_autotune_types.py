"""The decorator on tensors of narrow and packed types."""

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
        ("float8_e4m3fnuz", 1, True),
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
        with pytest.raises(tt.TuningError, match="elements of out differ"):
            kernel[(1,)](out, x)
