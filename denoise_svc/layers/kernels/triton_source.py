"""The GPU forms of the functions in plain.py. Each reads its rows once, and rounds where the plain one does.

A model's widths are constants of the build and token counts are not, so no mix of requests compiles anything again.
"""
# mypy: ignore-errors

import triton
import triton.language as tl

EPSILON = tl.constexpr(1e-6)


@triton.jit
def rounded(x, like):
    """To the precision of what `like` points to."""
    return x.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def read(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def modulate(
    stream,
    update,
    gate,
    shift,
    scale,
    rows,
    out,
    table_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program for each token. `update` and `gate` may both be None."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    own = token * WIDTH + columns
    table = tl.load(rows + token) * table_stride + columns
    x = read(stream + own, inside)
    if update is not None:
        x = rounded(x + rounded(read(gate + table, inside) * read(update + own, inside), out), out)
        tl.store(stream + own, x, inside)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = rounded(centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPSILON), out)
    scaled = rounded(normed * rounded(1 + read(scale + table, inside), out), out)
    tl.store(out + own, scaled + read(shift + table, inside), inside)


@triton.jit(do_not_specialize=["joint_tokens"])
def norm_rope_scatter(
    qkv,
    norms,
    rope,
    slots,
    joint,
    joint_tokens,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """A program for each token's queries, keys or values."""
    token = tl.program_id(0).to(tl.int64) // 3
    part = tl.program_id(0).to(tl.int64) % 3
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads < HEADS) & (dims < HEAD_DIM)
    x = read(qkv + (3 * token + part) * (HEADS * HEAD_DIM) + heads * HEAD_DIM + dims, inside)
    if part < 2:
        x = rounded(x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + EPSILON), joint)
        x = rounded(x * read(norms + part * HEAD_DIM + dims, dims < HEAD_DIM), joint)
        a, b = tl.split(tl.reshape(x, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        turn = read(rope + token * HEAD_DIM + dims, dims < HEAD_DIM)
        cos, sin = tl.split(tl.reshape(turn, (1, BLOCK_DIM // 2, 2)))
        x = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (BLOCK_HEADS, BLOCK_DIM))
    row = part * joint_tokens + tl.load(slots + token)
    tl.store(joint + row * (HEADS * HEAD_DIM) + heads * HEAD_DIM + dims, x, inside)


@triton.jit(do_not_specialize=["tokens"])
def accumulate_gelu(
    x,
    weight,
    y,
    scale,
    tokens,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """A program for each tile of y. Neighbouring programs share their rows of x."""
    across: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    rows = (tl.program_id(0) // across).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.program_id(0) % across * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = (rows < tokens) & (columns < WIDTH)
    before = tl.load(y + rows * WIDTH + columns, inside, other=0.0)
    total = tl.zeros((BLOCK_TOKENS, BLOCK_WIDTH), tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        ranks = first + tl.arange(0, BLOCK_RANK)
        left = tl.load(x + rows * RANK + ranks[None, :], (rows < tokens) & (ranks[None, :] < RANK), other=0.0)
        right = tl.load(
            weight + columns * RANK + ranks[:, None], (columns < WIDTH) & (ranks[:, None] < RANK), other=0.0
        )
        total = tl.dot(left, right, total, input_precision="ieee")
    z = rounded(before.to(tl.float32) + scale * total, y)
    # The tanh form of GELU, since (1 + tanh(u)) / 2 = sigmoid(2u).
    tl.store(y + rows * WIDTH + columns, z * tl.sigmoid(z * (1.59576912 + 0.0713548163 * z * z)), inside)


@triton.jit(do_not_specialize=["count"])
def normalize(
    pixels,
    gain,
    out,
    count,
    CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (rows < count) & (channels < CHANNELS)
    x = read(pixels + rows * CHANNELS + channels, inside)
    # Spread over the tile, or each thread would read one number and pass it on.
    gains = gain + tl.broadcast_to(channels, (BLOCK_PIXELS, BLOCK_CHANNELS))
    length = tl.maximum(tl.sqrt(tl.sum(x * x, 1, keep_dims=True)), 1e-12)
    tl.store(out + rows * CHANNELS + channels, x / length * read(gains, inside), inside)
