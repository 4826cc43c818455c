"""From logits to tokens, on the device and without waiting for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_pipelines.text.settings import Settings


class Sampler:
    """One request's. It draws from a CPU generator of its own, so no neighbour or device changes its numbers."""

    def __init__(self, settings: Settings, prompt: Sequence[int], banned: Sequence[int] = ()) -> None:
        self.settings, self.prompt = settings, sorted(set(prompt)) if settings.repetition_penalty != 1 else []
        self.generator = torch.Generator().manual_seed(settings.seed or 0)
        self.banned = torch.tensor([*settings.forbidden_token_ids, *banned], dtype=torch.long)

    def __call__(self, logits: Tensor, written: Sequence[int], *, confident: bool = False) -> Tensor:
        """[rows, vocabulary], which it may change, to float32 [rows, 2]: a token and its probability.

        Greedy tokens get their probability only if it is asked for with `confident`.
        """
        settings = self.settings
        self._penalize(logits, written)
        if len(self.banned):
            self.banned = send(self.banned, logits.device)
            logits.index_fill_(1, self.banned, -torch.inf)
        if settings.temperature == 0:
            best, tokens = (logits.softmax(1) if confident else logits).max(1)
            return torch.stack([tokens.float(), best], 1)

        kept = min(settings.top_k or logits.shape[1], logits.shape[1])
        values, order = logits.topk(kept) if settings.top_k or settings.top_p < 1 else (logits, None)
        weights = ((values - values.amax(1, keepdim=True)) / max(settings.temperature, 1e-30)).softmax(1)
        if settings.top_p < 1:  # the token that crosses top_p is in
            weights = weights * (weights.cumsum(1) - weights < settings.top_p)
        totals = weights.cumsum(1)
        draws = 1 - torch.rand(len(logits), 1, generator=self.generator)  # above 0, so never a token of weight 0
        picked = torch.searchsorted(totals, send(draws, logits.device) * totals[:, -1:]).clamp_(max=kept - 1)
        tokens = picked if order is None else order.gather(1, picked)
        return torch.cat([tokens.float(), weights.gather(1, picked) / totals[:, -1:]], 1)

    def _penalize(self, logits: Tensor, written: Sequence[int]) -> None:
        """As in transformers, repetition counts the prompt too. As in OpenAI's API, presence and frequency do not."""
        settings = self.settings
        if (factor := settings.repetition_penalty) != 1:
            seen = send(torch.tensor([*self.prompt, *written]), logits.device)
            scores = logits[:, seen]
            logits[:, seen] = torch.where(scores > 0, scores / factor, scores * factor)
        if written and (settings.presence_penalty or settings.frequency_penalty):
            tokens = send(torch.tensor(written), logits.device)
            counts = logits.new_zeros(logits.shape[1]).index_add_(0, tokens, logits.new_ones(len(tokens)))
            logits -= settings.presence_penalty * (counts > 0) + settings.frequency_penalty * counts
