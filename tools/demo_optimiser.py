"""The training loop that the demo's three models share: Muon for hidden matrices, Adam for the rest."""

import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of [N, rows, columns] near 1 by Newton-Schulz steps (Jordan et al., "Muon", 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def fit(model: nn.Module, loss_at: Callable[[int], Tensor], steps: int, lr: float, adam_for: tuple[str, ...]) -> None:
    """Minimise `loss_at(step)`. Vectors, and parameters with one of `adam_for` in their name, are left to Adam."""
    # torch.optim.Muon takes no convolutions and goes one matrix at a time, which is slow for many small ones.
    groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
    others = []
    for name, parameter in model.named_parameters():
        if parameter.squeeze().ndim < 2 or any(part in name for part in adam_for):
            others.append(parameter)
        else:
            groups[parameter.shape].append(parameter)
    momenta = {shape: torch.zeros(len(group), *shape).flatten(2) for shape, group in groups.items()}
    adam = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)

    start, recent = time.monotonic(), []
    for step in range(steps):
        rate = lr * min((step + 1) / 50, 1, (1 - step / steps) / 0.7)
        model.zero_grad()
        loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        adam.param_groups[0]["lr"] = rate
        adam.step()
        with torch.no_grad():
            for shape, group in groups.items():
                grads = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in group]).flatten(2)
                updates = orthogonalise(grads.lerp(momenta[shape].lerp_(grads, 0.08), 0.92))
                scale = 0.2 * max(updates.shape[1:]) ** 0.5  # the size of an Adam update, so that one rate serves both
                for weight, update in zip(group, updates, strict=True):
                    weight.sub_(update.reshape(shape), alpha=rate * scale)
        recent.append(loss.item())
        if (step + 1) % max(steps // 10, 1) == 0:
            mean, seconds = sum(recent) / len(recent), time.monotonic() - start
            print(f"{type(model).__name__} {step + 1}/{steps}: loss {mean:.4f}, {seconds:.0f} s", flush=True)
            recent.clear()
