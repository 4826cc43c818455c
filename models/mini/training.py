"""The seeded, resumable loop that trains every part of `mini`."""

import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn

SAVE_EVERY = 200
# Where the CPU has no bfloat16 instructions, emulating them is many times slower than float32.
FAST_DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def fast_precision() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.bfloat16 == FAST_DTYPE)


class Muon(torch.optim.Optimizer):
    """Momentum made orthogonal (Jordan et al., 2024). Unlike torch's, it batches matrices and takes convolutions."""

    def __init__(self, weights: list[nn.Parameter], lr: float) -> None:
        by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for weight in weights:
            by_shape.setdefault(weight.shape, []).append(weight)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            grads = torch.stack([weight.grad for weight in weights]).flatten(2)
            momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(grads)).lerp_(grads, 0.05)
            updates = _orthogonalize(grads.lerp_(momentum, 0.95))
            rate = group["lr"] * 0.2 * max(grads.shape[1:]) ** 0.5  # the size of an AdamW update
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - 0.02 * group["lr"]).sub_(update.reshape(weight.shape), alpha=rate)


def _orthogonalize(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(FAST_DTYPE)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def fit(
    model: nn.Module,
    losses: Callable[[Random, float], dict[str, Tensor]],
    *,
    matrices: list[nn.Parameter],
    steps: int,
    lr: float,
    checkpoint: Path,
) -> None:
    """Minimize the sum of `losses(rng, progress)`, with Muon for `matrices` and AdamW for the rest.

    Each step is seeded by its number, so a run resumed from `checkpoint` sees the same data.
    """
    others = [p for p in model.parameters() if p.requires_grad and not any(p is matrix for matrix in matrices)]
    optimizers = [Muon(matrices, lr), torch.optim.AdamW(others, lr, betas=(0.9, 0.98), weight_decay=0, fused=True)]
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, weights_only=True)
        done = state["step"]
        model.load_state_dict(state["model"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    started, history = time.monotonic(), []
    for step in range(done + 1, steps + 1):
        rng = Random(f"{checkpoint.stem} {step}")
        torch.manual_seed(rng.getrandbits(63))
        terms = losses(rng, step / steps)
        model.zero_grad()
        torch.stack(list(terms.values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * min(step / 60, 1, (steps + 1 - step) / (0.7 * steps))
            optimizer.step()
        history.append({name: term.item() for name, term in terms.items()})
        if step % SAVE_EVERY == 0 or step == steps:
            state = {"step": step, "model": model.state_dict(), "optimizers": [o.state_dict() for o in optimizers]}
            torch.save(state, checkpoint.with_suffix(".partial"))
            checkpoint.with_suffix(".partial").replace(checkpoint)
            print(
                f"{checkpoint.stem} {step}/{steps}, {time.monotonic() - started:.0f} s: {_means(history)}", flush=True
            )
            history.clear()


def _means(history: list[dict[str, float]]) -> str:
    names = sorted({name for terms in history for name in terms})
    columns = {name: [terms[name] for terms in history if name in terms] for name in names}
    return ", ".join(f"{name} {sum(values) / len(values):.4f}" for name, values in columns.items())
