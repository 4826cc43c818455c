"""Samples tokens from logits on the device, without synchronizing with the host."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_pipelines.text.settings import Settings


class Sampler:
    """One request's sampler. It has its own CPU generator, so its random numbers depend on neither batch nor device."""

    def __init__(
        self, settings: Settings, prompt: Sequence[int], banned: Sequence[int] = (), stop_ids: Collection[int] = ()
    ) -> None:
        self.settings = settings
        self.prompt = prompt
        self.prompt_vocabulary = sorted(set(prompt)) if settings.repetition_penalty != 1 else []
        self.stop_ids = stop_ids
        self.generator = torch.Generator().manual_seed(settings.seed or 0)
        self.banned = torch.tensor([*settings.forbidden_token_ids, *banned], dtype=torch.long)

    def __call__(self, logits: Tensor, written: Sequence[int], *, confident: bool = False) -> Tensor:
        """From logits [rows, vocabulary] to float32 [rows, 2]: a token and its probability. May modify `logits`.

        A greedy token comes with its probability only if `confident` is set, and otherwise with its logit.
        """
        settings = self.settings
        self._penalize(logits, written)
        if len(self.banned):
            self.banned = send(self.banned, logits.device)
            logits.index_fill_(1, self.banned, -torch.inf)
        if banned_now := [token for token in self._banned_after(written) if token < logits.shape[1]]:
            logits.index_fill_(1, send(torch.tensor(banned_now), logits.device), -torch.inf)
        if settings.is_greedy:
            scores = logits.softmax(1) if confident else logits
            best, tokens = scores.max(1)
            return torch.stack([tokens.float(), best], 1)
        return self._sample(logits)

    def _sample(self, logits: Tensor) -> Tensor:
        settings = self.settings
        vocabulary = logits.shape[1]
        kept = min(settings.top_k or vocabulary, vocabulary)
        order = None
        if settings.top_k or settings.top_p < 1:
            logits, order = logits.topk(kept)  # [rows, kept], in descending order

        temperature = max(settings.temperature, 1e-30)
        weights = logits - logits.amax(1, keepdim=True)
        weights = (weights / temperature).softmax(1)
        if settings.top_p < 1:
            in_nucleus = weights.cumsum(1) - weights < settings.top_p  # includes the token that crosses top_p
            weights = weights * in_nucleus
        if settings.min_p:
            weights = weights * (weights >= settings.min_p * weights.amax(1, keepdim=True))

        cumulative = weights.cumsum(1)
        total = cumulative[:, -1:]  # [rows, 1]
        draws = 1 - torch.rand(len(logits), 1, generator=self.generator)  # above 0, so never a token of weight 0
        targets = send(draws, logits.device) * total
        picked = torch.searchsorted(cumulative, targets).clamp_(max=kept - 1)
        tokens = picked if order is None else order.gather(1, picked)
        probabilities = weights.gather(1, picked) / total
        return torch.cat([tokens.float(), probabilities], 1)

    def _banned_after(self, written: Sequence[int]) -> set[int]:
        """The tokens that would end the answer too early, or repeat an n-gram of the prompt or the answer."""
        banned = set(self.stop_ids) if len(written) < self.settings.min_new_tokens else set()
        if size := self.settings.no_repeat_ngram_size:
            history = [*self.prompt, *written]
            prefix = history[len(history) - size + 1 :]
            for end in range(size - 1, len(history)):
                if not prefix or (history[end - 1] == prefix[-1] and history[end - size + 1 : end] == prefix):
                    banned.add(history[end])
        return banned

    def _penalize(self, logits: Tensor, written: Sequence[int]) -> None:
        """As in transformers, repetition counts the prompt too. As in OpenAI's API, presence and frequency do not."""
        settings = self.settings
        factor = settings.repetition_penalty
        if factor != 1:
            seen = send(torch.tensor([*self.prompt_vocabulary, *written]), logits.device)
            scores = logits[:, seen]
            logits[:, seen] = torch.where(scores > 0, scores / factor, scores * factor)
        if written and (settings.presence_penalty or settings.frequency_penalty):
            tokens = send(torch.tensor(written), logits.device)
            counts = logits.new_zeros(logits.shape[1]).index_add_(0, tokens, logits.new_ones(len(tokens)))
            logits -= settings.presence_penalty * (counts > 0) + settings.frequency_penalty * counts
