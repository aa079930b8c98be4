"""The GPU forms of plain.py's row-wise functions. Each reads its rows once, computes in fp32, and rounds at the end.

A model's widths are constants of a build and token counts are not, so no mix of requests compiles anything again.
"""
# mypy: ignore-errors

import triton
import triton.language as tl

# GELU's tanh form is x · sigmoid(x · (GELU_LINEAR + GELU_CUBIC · x²)), since (1 + tanh(u)) / 2 = sigmoid(2u).
GELU_LINEAR = tl.constexpr(1.59576912)
GELU_CUBIC = tl.constexpr(0.0713548163)


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def normalised(
    x,
    scale,
    shift,
    rows,
    token,
    tokens,
    table_stride,
    offset,
    epsilon,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (columns < WIDTH)
    # Spread over the tile, or each thread would read one number and pass it on.
    table = tl.broadcast_to(columns, (BLOCK_TOKENS, BLOCK))
    if rows is not None:
        table += tl.load(rows + token, token < tokens, other=0) * table_stride
    y = read(x + token * WIDTH + columns, inside)
    if CENTRED:
        y = tl.where(inside, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + epsilon)
    if scale is not None:
        y *= offset + read(scale + table, inside)
    if shift is not None:
        y += read(shift + table, inside)
    return y


@triton.jit
def activated(x, multiplier, token, columns, inside, stride, multiplier_stride, GELU: tl.constexpr):
    y = read(x + token * stride + columns, inside)
    if GELU:
        y *= tl.sigmoid(y * (GELU_LINEAR + GELU_CUBIC * y * y))
    else:
        y *= tl.sigmoid(y)
    if multiplier is not None:
        y *= read(multiplier + token * multiplier_stride + columns, inside)
    return y


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows"])
def norm(
    x,
    scale,
    shift,
    rows,
    out,
    tokens,
    table_stride,
    offset,
    epsilon,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program for each token, or for a few narrow ones. `scale`, `shift` and `rows` may be None."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    y = normalised(
        x, scale, shift, rows, token, tokens, table_stride, offset, epsilon, CENTRED, WIDTH, BLOCK_TOKENS, BLOCK
    )
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (columns < WIDTH)
    tl.store(out + token * WIDTH + columns, y, inside)


@triton.jit(do_not_specialize_on_alignment=["rows"])
def add_gated(x, update, gate, rows, out, table_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program for each BLOCK of each token. `x` may be None."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    own = token * WIDTH + columns
    gates = read(gate + tl.load(rows + token) * table_stride + columns, inside)
    y = gates * read(update + own, inside)
    if x is not None:
        y += read(x + own, inside)
    tl.store(out + own, y, inside)


@triton.jit
def activate(
    x, multiplier, out, stride, multiplier_stride, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """GELU's tanh form, or else SiLU. `multiplier` may be None."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = activated(x, multiplier, token, columns, inside, stride, multiplier_stride, GELU)
    tl.store(out + token * WIDTH + columns, y, inside)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate(
    x,
    weight,
    rope,
    slots,
    out,
    stride,
    epsilon,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """A program for each token. `weight` and `rope` may be None."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads < HEADS) & (dims < HEAD_DIM)
    y = read(x + token * stride + heads * HEAD_DIM + dims, inside)
    if weight is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / HEAD_DIM + epsilon)
        y *= read(weight + dims, dims < HEAD_DIM)
    if rope is not None:
        a, b = tl.split(tl.reshape(y, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        turn = read(rope + token * HEAD_DIM + dims, dims < HEAD_DIM)
        cos, sin = tl.split(tl.reshape(turn, (1, BLOCK_DIM // 2, 2)))
        y = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (BLOCK_HEADS, BLOCK_DIM))
    tl.store(out + tl.load(slots + token) * (HEADS * HEAD_DIM) + heads * HEAD_DIM + dims, y, inside)
