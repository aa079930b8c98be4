"""The GPU forms of int8.py. The rotation and the rounding end the kernel before a matmul, which ends with the rest."""
# mypy: ignore-errors

import triton
import triton.language as tl

from flowtick.nn.kernels import int8
from flowtick.nn.kernels.triton_source import activated, normalised, read

LEAST_MAGNITUDE = tl.constexpr(int8.LEAST_MAGNITUDE)
# Adding this rounds to a whole number, at a tie to even.
ROUNDER = tl.constexpr(12582912.0)
# Tiles of rows that take their turns on one tile of weights, while that is in the cache.
NEIGHBOURS = tl.constexpr(8)
BLOCK_RANK = tl.constexpr(32)


@triton.jit
def rotated(x, ROWS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr):
    """A sum of two has one order. Each is within a thread or a warp, so no number changes its place."""
    for power in tl.static_range(1, 5):
        if 4**power <= GROUP:
            quarters = tl.reshape(x, (ROWS * BLOCK // GROUP * 4 ** (power - 1), 2, 2, GROUP // 4**power))
            total = tl.sum(tl.sum(quarters, 2, keep_dims=True), 1, keep_dims=True)
            x = tl.reshape(total - 2 * quarters, (ROWS, BLOCK))
    return x


@triton.jit
def magnitudes(y):
    """As whole numbers, they keep their order, and NaN is the largest."""
    return (
        tl.maximum(tl.abs(y), LEAST_MAGNITUDE, propagate_nan=tl.PropagateNan.ALL).to(tl.int32, bitcast=True)
        & 0x7FFFFFFF
    )


@triton.jit
def largest_of(bits):
    return tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def rounded(y, largest):
    inverse = tl.div_rn(tl.full(largest.shape, 127.0, tl.float32), largest)
    return ((y * inverse + ROUNDER) - ROUNDER).to(tl.int8)


@triton.jit
def store_both(
    y,
    out,
    integers,
    scales,
    token,
    tokens,
    step,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
):
    """Whole rows, in floats for a LoRA, and from those very floats in int8."""
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (columns < WIDTH)
    y = y.to(out.dtype.element_ty)
    tl.store(out + token * WIDTH + columns, y, inside)
    y = rotated(tl.where(inside, y.to(tl.float32), 0.0), ROWS, BLOCK, GROUP)
    largest = largest_of(magnitudes(y))
    tl.store(scales + token, largest * step, token < tokens)
    tl.store(integers + token * WIDTH + columns, rounded(y, largest), inside)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows"])
def norm_quantize(
    x,
    scale,
    shift,
    rows,
    out,
    integers,
    scales,
    tokens,
    table_stride,
    offset,
    epsilon,
    step,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    y = normalised(
        x, scale, shift, rows, token, tokens, table_stride, offset, epsilon, CENTRED, WIDTH, BLOCK_TOKENS, BLOCK
    )
    store_both(y, out, integers, scales, token, tokens, step, WIDTH, BLOCK_TOKENS, BLOCK, GROUP)


@triton.jit(do_not_specialize=["tokens"])
def activate_quantize(
    x,
    multiplier,
    out,
    integers,
    scales,
    tokens,
    stride,
    multiplier_stride,
    step,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    y = activated(x, multiplier, token, columns, (token < tokens) & (columns < WIDTH), stride, multiplier_stride, GELU)
    store_both(y, out, integers, scales, token, tokens, step, WIDTH, BLOCK_TOKENS, BLOCK, GROUP)


@triton.jit
def read_rotated(row, factors, columns, width, BLOCK: tl.constexpr, GROUP: tl.constexpr):
    y = read(row + columns, columns < width)
    if factors is not None:
        y *= read(factors + columns, columns < width)
    return rotated(y, 1, BLOCK, GROUP)


@triton.jit
def quantize(x, factors, integers, scales, stride, width, step, BLOCK: tl.constexpr, GROUP: tl.constexpr):
    """For attention's output, gradients and weights: a program for each row, which it reads twice, the second time
    from the cache. So one build takes any width.
    """
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    bits = tl.zeros((1, BLOCK), tl.int32)
    for left in range(0, width, BLOCK):
        bits = tl.maximum(
            bits, magnitudes(read_rotated(x + token * stride, factors, left + columns, width, BLOCK, GROUP))
        )
    largest = largest_of(bits)
    tl.store(scales + token + tl.zeros((1, 1), tl.int64), largest * step)
    for left in range(0, width, BLOCK):
        y = read_rotated(x + token * stride, factors, left + columns, width, BLOCK, GROUP)
        tl.store(integers + token * width + left + columns, rounded(y, largest), left + columns < width)


@triton.jit
def rotate_groups(x, out, width, BLOCK: tl.constexpr, GROUP: tl.constexpr):
    """`out` may be `x`."""
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + start + columns, read_rotated(x + start, None, columns, width, BLOCK, GROUP), columns < width)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["row_scales"])
def matmul(
    x,
    weight,
    row_scales,
    column_scales,
    bias,
    hidden,
    up,
    out,
    tokens,
    inputs,
    outputs,
    rank,
    scaling,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """`column_scales` and `bias` may be None, and so may a LoRA's `hidden` and `up`."""
    band = NEIGHBOURS * tl.cdiv(outputs, BLOCK_OUTPUTS)
    top = tl.program_id(0) // band * NEIGHBOURS
    height = tl.minimum(tl.cdiv(tokens, BLOCK_TOKENS) - top, NEIGHBOURS)
    place = tl.program_id(0) % band
    token = (top + place % height).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    column = (place // height).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    is_token = token < tokens
    is_column = column < outputs
    sums = tl.zeros((BLOCK_TOKENS, BLOCK_OUTPUTS), tl.int32)
    for first in range(0, inputs, BLOCK_INPUTS):
        k = first + tl.arange(0, BLOCK_INPUTS)
        left = tl.load(x + token * inputs + k[None, :], is_token & (k[None, :] < inputs), other=0)
        right = tl.load(weight + column * inputs + k[:, None], is_column & (k[:, None] < inputs), other=0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    y = sums.to(tl.float32) * read(row_scales + token, is_token)
    if column_scales is not None:
        y *= read(column_scales + column, is_column)
    if bias is not None:
        y += read(bias + column, is_column)
    if hidden is not None:
        for first in tl.range(0, rank, BLOCK_RANK, num_stages=1):
            r = first + tl.arange(0, BLOCK_RANK)
            scaled = read(hidden + token * rank + r[None, :], is_token & (r[None, :] < rank)) * scaling
            factor = tl.load(up + column * rank + r[:, None], is_column & (r[:, None] < rank), other=0.0)
            y = tl.dot(scaled.to(factor.dtype), factor, y, input_precision="ieee")
    tl.store(out + token * outputs + column, y, is_token & is_column)
