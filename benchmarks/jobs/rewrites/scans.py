"""A running sum, and the gated recurrence of linear RNNs."""

from functools import partial

import torch
import triton
import triton.language as tl

from .pair import Pair

_CHANNELS = 128  # of one program


@triton.jit
def _running_sum(X, Y, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    carry = tl.zeros((1,), tl.float32)
    for start in range(0, N, B):
        columns = start + tl.arange(0, B)
        places = tl.program_id(0) * N + columns
        x = tl.load(X + places, columns < N, other=0.0)
        sums = tl.cumsum(x, 0) + carry
        tl.store(Y + places, sums - x if FAULT == "exclusive" else sums, columns < N)
        if FAULT == "short_carry":
            x = tl.where(columns < start + B - 1, x, 0.0)
        carry += tl.sum(x, 0)


def series(draw):
    return {"x": draw.normal(*draw.sizes((512, 16000), (2, 1100)))}


def eager_cumsum(x):
    return x.cumsum(-1)


def fused_cumsum(x, fault):
    y = torch.empty_like(x)
    _running_sum[(len(x),)](x, y, x.shape[1], 1024, fault)
    return y


@triton.jit
def _recur(Gates, X, States, T: tl.constexpr, C: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    channels = tl.program_id(1) * B + tl.arange(0, B)
    state = tl.zeros((B,), tl.float32)
    for step in range(T):
        places = (tl.program_id(0) * T + step) * C + channels
        kept = tl.sigmoid(tl.load(Gates + places, channels < C).to(tl.float32))
        if FAULT == "forgets":
            state = tl.where(step == T // 2, 0.0, state)
        state = kept * state + (1 - kept) * tl.load(X + places, channels < C).to(tl.float32)
        tl.store(States + places, state, channels < C)


@triton.jit
def _recur_backward(
    Gates, X, States, Dstates, Dgates, Dx, T: tl.constexpr, C: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr
):
    channels = tl.program_id(1) * B + tl.arange(0, B)
    inside, carry = channels < C, tl.zeros((B,), tl.float32)
    for done in range(T):
        step = T - 1 - done
        places = (tl.program_id(0) * T + step) * C + channels
        kept = tl.sigmoid(tl.load(Gates + places, inside))
        if FAULT == "backward_off_by_one":
            before = tl.load(States + places, inside)
        else:
            before = tl.load(States + places - C, inside & (step > 0), other=0.0)
        carry += tl.load(Dstates + places, inside)
        tl.store(Dx + places, carry * (1 - kept), inside)
        tl.store(Dgates + places, carry * (before - tl.load(X + places, inside)) * kept * (1 - kept), inside)
        carry *= kept


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gates, x, fault):
        (batch, steps, channels), states = x.shape, torch.empty_like(x)
        ctx.grid, ctx.settings = (batch, triton.cdiv(channels, _CHANNELS)), (steps, channels, _CHANNELS, fault)
        _recur[ctx.grid](gates, x, states, *ctx.settings)
        ctx.save_for_backward(gates, x, states)
        return states

    @staticmethod
    def backward(ctx, dstates):
        gates, x, states = ctx.saved_tensors
        dgates, dx = torch.empty_like(gates), torch.empty_like(x)
        _recur_backward[ctx.grid](gates, x, states, dstates.contiguous(), dgates, dx, *ctx.settings)
        return dgates, dx, None


def sequences(draw, grad=True):
    shape = draw.sizes((8, 128, 2560), (2, 6, 20))
    return {"gates": draw.normal(*shape, mean=2, grad=grad), "x": draw.normal(*shape, grad=grad)}


def eager_rnn(gates, x):
    kept = torch.sigmoid(gates)
    state, states = torch.zeros_like(x[:, 0]), []
    for share, added in zip(kept.unbind(1), ((1 - kept) * x).unbind(1), strict=True):
        state = share * state + added
        states.append(state)
    return torch.stack(states, 1)


def fused_rnn(gates, x, fault):
    return _Recurrence.apply(gates, x, fault)


F32, BF16 = torch.float32, torch.bfloat16
forward_sequences = partial(sequences, grad=False)
PAIRS = [
    Pair("cumsum_f32", F32, series, eager_cumsum, fused_cumsum, ("exclusive", "short_carry", "gain_2")),
    Pair("recurrence_f32", F32, sequences, eager_rnn, fused_rnn, ("forgets", "gradient_gain_5", "backward_off_by_one")),
    Pair("recurrence_bf16", BF16, forward_sequences, eager_rnn, fused_rnn, ("forgets", "gain_2", "gain_5")),
]
