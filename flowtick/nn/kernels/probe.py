"""Runs kernels on fixed random inputs: to check that they are right and batch-invariant, and to tell them apart.

A sum that is taken in another order differs by about 2⁻²⁴, which rounding to bf16 nearly always hides. So the inputs
for invariance cancel: their exact sum is 0, and the result is the rounding error itself.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from flowtick.errors import Error
from flowtick.nn.kernels.attention import LONG_SEQUENCE, Attention
from flowtick.nn.kernels.int8 import Addend
from flowtick.nn.kernels.plain import Kernels, Spans

# Of a row's length. In bf16, one rounding moves a number by up to 2⁻⁸ of it.
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 4e-3}
# A library chooses its kernel by the number of rows, so these span a lone timestep to the largest token budget.
ALWAYS_PROBED_ROWS = 4200
MOST_ROWS = 65536
_FEW_ROWS = (1, 2, 7, 16, 40, 64, 100, 128, 333, 512, 700, 1024, 1500, 2048, 2500, 3300, ALWAYS_PROBED_ROWS)
_MANY_ROWS = (6000, 8192, 12000, 16384, 24000, 32768, 48000)
# A call's rows repeat these. A prime number of them puts each at every place in a tile.
_DISTINCT_ROWS = 251
# Of queries and of keys: short sequences beside long ones, and each kind attending to the other.
SEQUENCES = ((1, 1), (17, 17), (2125, 2125), (128, 128), (201, 201), (700, 700), (1100, 77), (9, 1100))
_DIGEST_LENGTHS = (150, 201, 150, 139)
_HEADS = 4
_RANK = 64


class Inputs:
    """Random tensors that are the same on every machine, and that leave torch's own generator alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        # Whole numbers, since randn's last bits depend on the processor. A large tensor repeats a prime count of them.
        count = torch.Size(shape).numel()
        drawn = torch.randint(-(2**15), 2**15, (min(count, 65521),), generator=self._generator, device="cpu")
        repeated = (drawn.float() / 2**14).to(self.device, self.dtype).repeat(-(-count // len(drawn)))
        return repeated[:count].view(shape)


@contextlib.contextmanager
def isolated(kernels: Kernels, device: torch.device) -> Iterator[None]:
    """The settings of a forward pass, whatever the trainer around it has chosen."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), kernels.settings():
        yield


def widened(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.is_floating_point() else tensor


def require_close(name: str, found: Tensor, expected: Tensor, remedy: str) -> None:
    """Row by row, so that one wrong row among many shows. A row that overflows in both is not judged."""
    distance = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-3)
    judged = expected.to(found.dtype).isfinite().all(-1)
    error = float(distance.where(judged, 0).max())
    if not error <= _TOLERANCES[found.dtype]:
        raise Error(f"the kernel {name} is {error:.2g} away from plain PyTorch on {found.device}; {remedy}")


def row_counts(room: int) -> list[int]:
    """The sizes at which to probe a matmul, given memory for so many rows."""
    many = [count for count in (*_MANY_ROWS, MOST_ROWS) if count <= min(room, MOST_ROWS)]
    return [*_FEW_ROWS, *many]


def invariant_rows(
    matmul: Callable[..., Tensor],
    outputs: int,
    inputs: int,
    counts: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
) -> int:
    """The last of `counts` up to which every row keeps its bits: with a bias, without one, and added in place."""
    x, weight, start = _cancelling_matmul(Inputs(device, dtype), outputs, inputs)

    def results(count: int) -> Iterator[Tensor]:
        rows = _repeated(x, count)
        yield matmul(rows, weight, None, 1.0, None)
        yield matmul(rows, weight, start[0], 0.5, None)
        yield matmul(rows, weight, None, 1.0, _repeated(start, count))

    expected = list(results(_DISTINCT_ROWS))
    passed = 0
    for count in counts:
        if not all(map(_is_repeat_of, results(count), expected)):
            break
        passed = count
    return passed


def _cancelling_matmul(random: Inputs, outputs: int, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, a weight, and what to add. Every other output cancels; the rest show how the last rounding is done."""
    half = inputs // 2
    x = random(_DISTINCT_ROWS, inputs)
    x[:, half : 2 * half] = x[:, :half]
    weight = random(outputs, inputs)
    weight[::2, half : 2 * half] = -weight[::2, :half]
    weight[::2, 2 * half :] = 0
    start = random(_DISTINCT_ROWS, outputs)
    start[:, ::2] = 0
    return x, weight, start


def _repeated(rows: Tensor, count: int) -> Tensor:
    return rows.repeat(-(-count // len(rows)), 1)[:count]


def _is_repeat_of(found: Tensor, rows: Tensor) -> bool:
    repeats, rest = divmod(len(found), len(rows))
    whole, last = found.split([len(found) - rest, rest])
    return torch.equal(whole.view(repeats, *rows.shape), rows.expand(repeats, -1, -1)) and torch.equal(
        last, rows[:rest]
    )


def check_attention(attention: Attention, device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Raises unless the kernel agrees with attention written out in fp64, which TF32 does not touch."""
    random = Inputs(device, dtype)
    sequences = []
    for queries, keys in SEQUENCES:
        sequences.append((random(queries, _HEADS, head_dim), *random(2, keys, _HEADS, head_dim)))
    with isolated(Kernels(), device):
        attended = _attend(attention, sequences)
    for found, sequence in zip(attended, sequences, strict=True):
        query, key, value = (tensor.double().transpose(0, 1) for tensor in sequence)
        expected = ((query @ key.mT / head_dim**0.5).softmax(-1) @ value).transpose(0, 1)
        require_close(attention.name, found.flatten(1), expected.flatten(1), "use another --attention")


def attention_is_invariant(attention: Attention, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether each sequence gets the bits that it gets alone: beside longer ones, and in a pass of a whole tick."""
    sequences = _cancelling_sequences(Inputs(device, dtype), SEQUENCES, _HEADS, head_dim)
    in_a_tick = -(-MOST_ROWS // sum(queries for queries, _ in SEQUENCES))
    short = [index for index, lengths in enumerate(SEQUENCES) if max(lengths) < LONG_SEQUENCE]
    everyone = list(range(len(sequences)))
    with isolated(Kernels(), device):
        alone = [_attend(attention, [sequence])[0] for sequence in sequences]
        # Without a long sequence, the cudnn kernel makes one call of flash2 for them all.
        for crowd in (short, short * in_a_tick, everyone * in_a_tick):
            together = _attend(attention, [sequences[index] for index in crowd])
            if not all(torch.equal(found, alone[index]) for found, index in zip(together, crowd, strict=True)):
                return False
    return True


def rows_are_independent(kernels: Kernels, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the norms, activations and RoPE give a token the same bits in a call of any size."""
    x = Inputs(device, dtype)(_DISTINCT_ROWS, _HEADS * head_dim)

    def results(count: int) -> Tensor:
        tokens = _repeated(x, count).unflatten(1, (_HEADS, head_dim))
        return torch.cat(_query_and_value(kernels, tokens), 1).flatten(1)

    with isolated(kernels, device):
        expected = results(_DISTINCT_ROWS)
        return all(_is_repeat_of(results(count), expected) for count in (1, 7, 100, 1024, MOST_ROWS))


def heads_are_independent(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, heads: int, head_dim: int, own_heads: int
) -> bool:
    """Whether a rank's share of attention's heads get the bits that they get among all.

    A library splits the keys when it has too few heads and queries to fill the GPU, so each sequence goes alone.
    """

    def attention(query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans) -> Tensor:
        return kernels.attention(query, key, value, queries=queries, keys=keys)

    lengths = list(SEQUENCES)
    if kernels.name == "native":  # which has one way for every length, and would take seconds over the long ones
        lengths = [pair for pair in lengths if min(pair) < 256]
    with isolated(kernels, device):
        for sequence in _cancelling_sequences(Inputs(device, dtype), lengths, heads, head_dim):
            (whole,) = _attend(attention, [sequence])
            (share,) = _attend(attention, [[tensor[:, -own_heads:] for tensor in sequence]])
            if not torch.equal(share, whole[:, -own_heads:]):
                return False
    return True


def _cancelling_sequences(
    random: Inputs, lengths: Iterable[tuple[int, int]], heads: int, head_dim: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Queries, keys and values. Each key comes twice, and half of its value changes sign the second time."""
    sequences = []
    for queries, keys in lengths:
        half = keys // 2
        key, value = random(2, keys, heads, head_dim)
        key[half : 2 * half] = key[:half]
        value[half : 2 * half, :, ::2] = -value[:half, :, ::2]
        value[2 * half :, :, ::2] = 0
        sequences.append((random(queries, heads, head_dim), key, value))
    return sequences


def _attend(attention: Callable[..., Tensor], sequences: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """One pass. Each sequence is its queries, keys and values."""
    query, key, value = (torch.cat(tensors).contiguous() for tensors in zip(*sequences, strict=True))
    queries = Spans.of([len(sequence[0]) for sequence in sequences], query.device)
    keys = Spans.of([len(sequence[1]) for sequence in sequences], query.device)
    return attention(query, key, value, queries, keys).split(queries.lengths)


def digest(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, head_dim: int, shapes: Iterable[tuple[int, int]]
) -> str:
    """Equal for two processes whose kernels gave the same bits, with weights of these shapes."""
    hashed = hashlib.sha256()
    with isolated(kernels, device):
        for result in _samples(kernels, Inputs(device, dtype), head_dim, shapes):
            hashed.update(result.float().cpu().numpy().tobytes())
    return hashed.hexdigest()[:16]


def _samples(kernels: Kernels, random: Inputs, head_dim: int, shapes: Iterable[tuple[int, int]]) -> Iterator[Tensor]:
    lengths = list(_DIGEST_LENGTHS)
    if kernels.attention_name == "cudnn":
        lengths.append(LONG_SEQUENCE + 77)
    key = random(sum(lengths), _HEADS, head_dim)
    query, value = _query_and_value(kernels, key)
    spans = Spans.of(lengths, key.device)
    yield kernels.attention(query, key, value, queries=spans, keys=spans)
    for outputs, inputs in shapes:
        yield kernels.matmul(random(37, inputs) / 64, random(outputs, inputs), random(outputs))
        if kernels.int8:
            x, weight = (kernels.int8.quantize(random(rows, inputs) / 64) for rows in (37, outputs))
            lora = Addend(random(37, _RANK), random(outputs, _RANK), 0.3)
            yield kernels.int8.matmul(x, weight, random(outputs), lora, random.dtype)


def _query_and_value(kernels: Kernels, x: Tensor) -> tuple[Tensor, Tensor]:
    """x, of [tokens, heads, head_dim], through the kernels that take each token alone."""
    normed = kernels.norm(x.flatten(1), None, None, None, centred=True, offset=0.0, epsilon=1e-6)
    value = kernels.activate(normed, kernels.activate(normed, None, kind="gelu_tanh"), kind="silu").view(x.shape)
    query = kernels.rotate(x, x.new_ones(x.shape[2]), x[:, 0].float().unflatten(1, (-1, 2)).contiguous(), epsilon=1e-6)
    return query, value
