"""Both strategies without pages, batches or a prefix cache: each pass runs the whole sequence, densely masked."""

import torch
from transformers import AttentionInterface, Qwen2Config, Qwen2ForCausalLM

from omni_models.loading.files import read_json


def _attention(module, q, k, v, _, scaling, *, block, stored, fresh, **__):
    """With `fresh`, all other positions keep the K/V that `stored` has from the last full pass."""
    if fresh is not None:
        old_k, old_v = stored[module.layer_idx]
        old_k[:, :, fresh], old_v[:, :, fresh] = k[:, :, fresh], v[:, :, fresh]
        k, v = old_k, old_v
    stored[module.layer_idx] = (k, v)
    blocks = torch.arange(q.shape[2]) // block
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT * scaling).masked_fill(blocks > blocks[:, None], -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2), None


AttentionInterface.register("naive_blocks", _attention)


class Naive:
    def __init__(self, folder, known_tokens):
        config = read_json(folder / "config.json")
        self.mask, self.end = config["mask_token_id"], config["eos_token_id"]
        plain = Qwen2Config(**{key: value for key, value in config.items() if key not in ("model_type", "auto_map")})
        self.model = Qwen2ForCausalLM.from_pretrained(
            folder, config=plain, attn_implementation="naive_blocks", dtype=torch.float32
        )
        self.banned, self.stored = [self.mask, *range(known_tokens, config["vocab_size"])], {}

    @torch.no_grad()
    def predictions(self, tokens, block, fresh=None):
        """(confidence, token) by the position that it is for."""
        ids = torch.tensor([[self.mask if token is None else token for token in tokens]])
        logits = self.model(ids, use_cache=False, block=block, stored=self.stored, fresh=fresh).logits[0]
        logits[:, self.banned] = -torch.inf
        self.passes += 1
        return [None, *zip(*(x.tolist() for x in logits.softmax(-1).max(-1)), strict=True)]

    def _result(self, tokens, prompt, budget):
        new = [*tokens[len(prompt) :], None]
        new = new[: new.index(None)][:budget]
        return new[: new.index(self.end) + 1] if self.end in new else new if len(new) == budget else None

    def fast_dllm_v2(self, prompt, max_new_tokens, threshold, block_size=32, sub_block_size=8, use_block_cache=False):
        tokens, self.passes, had_pass = prompt + [None] * (-len(prompt) % block_size), 0, False
        while (result := self._result(tokens, prompt, max_new_tokens)) is None:
            if None not in tokens:
                tokens, had_pass = (
                    [*tokens, self.predictions(tokens, block_size)[-1][1], *[None] * (block_size - 1)],
                    False,
                )
                continue
            first = tokens.index(None) // sub_block_size * sub_block_size
            refine = use_block_cache and had_pass and tokens[first] is not None
            guesses = self.predictions(tokens, block_size, slice(first, first + sub_block_size) if refine else None)
            masked, had_pass = [at for at in range(first, first + sub_block_size) if tokens[at] is None], True
            for at in [
                max(masked, key=lambda at: guesses[at][0]),
                *(at for at in masked if guesses[at][0] > threshold),
            ]:
                tokens[at] = guesses[at][1]
        return result

    def multi_bd(
        self,
        prompt,
        max_new_tokens,
        threshold,
        block_size=32,
        buffer_size=4,
        add_block_threshold=0.1,
        semi_complete_threshold=0.9,
    ):
        size, self.passes = block_size, 0
        tokens, cached = prompt + [None] * (-len(prompt) % size), (len(prompt) - 1) // size

        def progress(index):
            return 1 if index < cached else 1 - tokens[index * size : (index + 1) * size].count(None) / size

        while (result := self._result(tokens, prompt, max_new_tokens)) is None:
            count = len(tokens) // size
            wanted = len(tokens) < len(prompt) + max_new_tokens and self.end not in tokens[len(prompt) :]
            if wanted and count - cached < buffer_size and progress(count - 1) >= add_block_threshold:
                tokens, count = tokens + [None] * size, count + 1
            guesses, before = self.predictions(tokens, size), [progress(index) for index in range(count)]
            for index in range(cached, count):
                masked = [at for at in range(index * size, (index + 1) * size) if tokens[at] is None]
                sure = [at for at in masked if guesses[at][0] > threshold]
                if masked and not sure and (index == cached or before[index - 1] >= semi_complete_threshold):
                    sure = [max(masked, key=lambda at: guesses[at][0])]
                for at in sure:
                    tokens[at] = guesses[at][1]
            while cached < count and before[cached] == 1:
                cached += 1
        return result
