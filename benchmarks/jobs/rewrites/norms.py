"""Norms over rows, and the gated activation that follows them."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .pair import Pair

EPSILON = 1e-5
_PROGRAMS = 128  # of a backward. Each sums the weights' gradients over its own rows


@triton.jit
def _normalized(x, inside, epsilon, N: tl.constexpr, CENTER: tl.constexpr, FAULT: tl.constexpr):
    """Return a row at unit scale, and the factor that brought it there."""
    if CENTER:
        x = tl.where(inside, x - tl.sum(x, 0) / N, 0.0)
    squares = x * x
    if FAULT == "tail":
        squares = tl.where(tl.arange(0, x.shape[0]) < N - N // 32, squares, 0.0)
    variance = tl.sum(squares, 0) / N
    if FAULT != "no_epsilon":
        variance += epsilon
    factor = 1 / tl.sqrt(variance)
    return x * factor, factor


@triton.jit
def _norm(X, Residual, W, Bias, Y, Sum, epsilon, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    """A layer norm if there is a bias, and otherwise an RMS norm."""
    columns = tl.arange(0, B)
    places, inside = tl.program_id(0) * N + columns, columns < N
    x = tl.load(X + places, inside, other=0.0).to(tl.float32)
    if Residual is not None:
        x += tl.load(Residual + places, inside, other=0.0).to(tl.float32)
        tl.store(Sum + places, x, inside)
    unit, _ = _normalized(x, inside, epsilon, N, Bias is not None, FAULT)
    y = unit * tl.load(W + columns, inside).to(tl.float32)
    if Bias is not None:
        y += tl.load(Bias + columns, inside).to(tl.float32)
    tl.store(Y + places, y, inside)


@triton.jit
def _norm_backward(
    X, W, Dy, Dx, Dw, Dbias, rows, epsilon,
    STEPS: tl.constexpr, CENTER: tl.constexpr, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, B)
    inside = columns < N
    w = tl.load(W + columns, inside, other=0.0).to(tl.float32)
    dw, dbias = tl.zeros((B,), tl.float32), tl.zeros((B,), tl.float32)
    for step in range(STEPS):
        row = tl.program_id(0) * STEPS + step
        places, mask = row * N + columns, inside & (row < rows)
        x, dy = tl.load(X + places, mask, other=0.0), tl.load(Dy + places, mask, other=0.0).to(tl.float32)
        unit, factor = _normalized(x.to(tl.float32), inside, epsilon, N, CENTER, FAULT)
        dunit = dy * w
        dx = dunit
        if FAULT != "backward_no_projection":
            dx -= unit * (tl.sum(dunit * unit, 0) / N)
        if CENTER and FAULT != "backward_no_mean":
            dx -= tl.sum(dunit, 0) / N
        tl.store(Dx + places, dx * factor, mask)
        dw += tl.where(mask, dy * unit, 0.0)
        dbias += dy
    tl.store(Dw + tl.program_id(0) * N + columns, dw, inside)
    tl.store(Dbias + tl.program_id(0) * N + columns, dbias, inside)


def _settings(x, fault):
    return x.shape[1], triton.next_power_of_2(x.shape[1]), fault


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, fault):
        y, ctx.has_bias, ctx.fault = torch.empty_like(x), bias is not None, fault
        _norm[(len(x),)](x, None, weight, bias, y, None, EPSILON, *_settings(x, fault), num_warps=8)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        steps = triton.cdiv(len(x), _PROGRAMS)
        programs, dx = triton.cdiv(len(x), steps), torch.empty_like(x)
        dw, dbias = (x.new_empty((programs, x.shape[1]), dtype=torch.float32) for _ in range(2))
        settings = len(x), EPSILON, steps, ctx.has_bias, *_settings(x, ctx.fault)
        _norm_backward[(programs,)](x, weight, dy.contiguous(), dx, dw, dbias, *settings, num_warps=16)
        if ctx.fault == "backward_drops_rows":
            dw = dw[:-1]
        return dx, dw.sum(0).to(x.dtype), dbias.sum(0).to(x.dtype) if ctx.has_bias else None, None


def tokens(draw, grad=True):
    """Rows differ in scale, as embeddings and late layers do, so that the epsilon matters to some."""
    rows, width = draw.sizes((2000, 5120), (6, 40))
    scale = torch.logspace(-2.3, 0.7, rows, device=draw.device)[:, None]
    x = draw.normal(rows, width, scale=scale, mean=0.3 * scale, grad=grad)
    return {"x": x, "weight": draw.normal(width, scale=0.2, mean=1, grad=grad)}


def tokens_and_bias(draw):
    found = tokens(draw)
    return found | {"bias": draw.normal(len(found["weight"]), scale=0.1, grad=True)}


def tokens_and_residual(draw):
    return tokens(draw, grad=False) | {"residual": tokens(draw, grad=False)["x"]}


def eager_rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPSILON)).to(x.dtype)


def fused_rms(x, weight, fault):
    return _Norm.apply(x, weight, None, fault)


def eager_layer(x, weight, bias):
    centered = x - x.mean(-1, keepdim=True)
    return centered / torch.sqrt(centered.pow(2).mean(-1, keepdim=True) + EPSILON) * weight + bias


def fused_layer(x, weight, bias, fault):
    return _Norm.apply(x, weight, bias, fault)


def eager_add_rms(x, residual, weight):
    total = x + residual
    return eager_rms(total, weight), total


def fused_add_rms(x, residual, weight, fault):
    y, total = torch.empty_like(x), torch.empty_like(x)
    _norm[(len(x),)](x, residual, weight, None, y, total, EPSILON, *_settings(x, fault), num_warps=8)
    return y, total


@triton.jit
def _swiglu(Gate, Up, Y, n, B: tl.constexpr):
    places = tl.program_id(0) * B + tl.arange(0, B)
    gate, up = tl.load(Gate + places, places < n).to(tl.float32), tl.load(Up + places, places < n).to(tl.float32)
    tl.store(Y + places, gate * tl.sigmoid(gate) * up, places < n)


@triton.jit
def _swiglu_backward(Gate, Up, Dy, Dgate, Dup, n, B: tl.constexpr, FAULT: tl.constexpr):
    places = tl.program_id(0) * B + tl.arange(0, B)
    gate, up = tl.load(Gate + places, places < n).to(tl.float32), tl.load(Up + places, places < n).to(tl.float32)
    dy, opened = tl.load(Dy + places, places < n).to(tl.float32), tl.sigmoid(gate)
    slope = opened
    if FAULT != "backward_no_term":
        slope += gate * opened * (1 - opened)
    tl.store(Dgate + places, dy * up * slope, places < n)
    tl.store(Dup + places, dy * gate * opened, places < n)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, fault):
        y, ctx.grid, ctx.fault = torch.empty_like(gate), (triton.cdiv(gate.numel(), 1024),), fault
        _swiglu[ctx.grid](gate, up, y, y.numel(), 1024)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        _swiglu_backward[ctx.grid](gate, up, dy.contiguous(), dgate, dup, gate.numel(), 1024, ctx.fault)
        return dgate, dup, None


def gated(draw):
    return {name: draw.normal(*draw.sizes((1000, 14336), (4, 50)), grad=True) for name in ("gate", "up")}


def eager_swiglu(gate, up):
    return F.silu(gate) * up


def fused_swiglu(gate, up, fault):
    return _Swiglu.apply(gate, up, fault)


F32, BF16 = torch.float32, torch.bfloat16
PAIRS = [
    Pair("rms_norm_f32", F32, tokens, eager_rms, fused_rms, ("no_epsilon", "tail", "backward_no_projection")),
    Pair("rms_norm_bf16", BF16, tokens, eager_rms, fused_rms, ("no_epsilon", "gain_2", "backward_drops_rows")),
    Pair("layer_norm_bf16", BF16, tokens_and_bias, eager_layer, fused_layer, ("tail", "gain_5", "backward_no_mean")),
    Pair(
        "add_rms_norm_bf16", BF16, tokens_and_residual, eager_add_rms, fused_add_rms, ("no_epsilon", "tail", "gain_2")
    ),
    Pair("swiglu_bf16", BF16, gated, eager_swiglu, fused_swiglu, ("gain_2", "gradient_gain_5", "backward_no_term")),
]
