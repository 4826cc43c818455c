"""Trains `mini-text` and writes it in Fast-dLLM v2's published format: `python -m mini.train_text`.

The network is transformers' Qwen2, so the miniature owes nothing to the code that it is used to test.
"""

from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
import tyro
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

from mini.descriptions import description, is_held_out, random_prompt
from mini.scenes import COLOURS, PLACES, SHAPES, TABLES
from mini.tokenizer import CHAT_TEMPLATE
from mini.training import fast_precision, fit
from omni_models.loading.files import read_json, write_json

CONFIG = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
CONFIG |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "tie_word_embeddings": True}
BLOCK, MASK, STEPS, BATCH, LONGEST = 32, "|<MASK>|", 7000, 8, 96
ATTRIBUTES = "".join(f" {word}" for word in (*COLOURS, *SHAPES, *TABLES, *PLACES, "moving", "and"))
STRESS = 8.0  # how many times an attribute counts. The rest of a description is formula, and soon learned
UPSAMPLING = {"instruction": "{prompt}", "plain_text": True, "max_new_tokens": 96}


def example(rng: Random) -> tuple[str, str]:
    prompt, claims = random_prompt(rng)
    return example(rng) if is_held_out(prompt) else (prompt, description(rng, claims))


def build_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer, rng = Tokenizer(models.BPE()), Random("tokenizer")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(("user\n{}\nassistant\n{}".format(*example(rng)) for _ in range(8000)), trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", MASK])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)


def losses(model: Qwen2ForCausalLM, tokenizer: PreTrainedTokenizerFast, rng: Random) -> dict[str, Tensor]:
    """Fast-dLLM v2's objective. The two noisy copies share a clean one."""
    mask_id, rows, answers = tokenizer.convert_tokens_to_ids(MASK), [], []  # type: ignore[var-annotated]
    while len(rows) < BATCH:
        prompt, answer = example(rng)
        opening = tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
        if len(ids := opening + tokenizer.encode(f"{answer}<|im_end|>")) <= LONGEST:
            rows.append(ids + [mask_id] * (LONGEST - len(ids)))
            answers.append([len(opening) <= at < len(ids) for at in range(LONGEST)])
    clean, answer_at = torch.tensor(rows), torch.tensor(answers)
    rates = 0.001 + 0.999 * torch.rand(BATCH, LONGEST // BLOCK).repeat_interleave(BLOCK, 1)
    chosen = torch.rand(clean.shape) < rates
    masked = torch.cat([chosen & answer_at, ~chosen & answer_at], 1)
    # The clean copy's last block is left out, since no noisy block comes after it.
    ids = torch.cat([clean.repeat(1, 2).masked_fill(masked, mask_id), clean[:, :-BLOCK]], 1)
    copy, positions = torch.arange(ids.shape[1]) // LONGEST, torch.arange(ids.shape[1]) % LONGEST
    blocks = positions // BLOCK
    visible = ((copy == copy[:, None]) & (blocks == blocks[:, None])) | ((copy == 2) & (blocks < blocks[:, None]))
    with fast_precision():
        hidden = model.model(ids, visible[None, None], positions[None], use_cache=False).last_hidden_state
        # Row i - 1 predicts token i. In decoding, a block's first token comes from the finished block before it.
        before = torch.arange(2 * LONGEST) - 1
        before = torch.where(positions[: 2 * LONGEST] % BLOCK == 0, 2 * LONGEST + positions[: 2 * LONGEST] - 1, before)
        logits = model.lm_head(hidden[:, before][masked]).float()
    targets = clean.repeat(1, 2)[masked]
    weights = torch.where(torch.isin(targets, torch.tensor(tokenizer.encode(ATTRIBUTES))), STRESS, 1.0)
    return {"masked": (weights * F.cross_entropy(logits, targets, reduction="none")).sum() / weights.sum()}


def main(output: Path = Path("models/omni_models/builtin/mini-text"), work: Path = Path("build/mini")) -> None:
    """Train the miniature. Run it again to resume.

    Args:
        output: Where the finished checkpoint goes.
        work: Where training keeps its progress.
    """
    work.mkdir(parents=True, exist_ok=True)
    tokenizer = build_tokenizer()
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1000.0}
    model = Qwen2ForCausalLM(
        Qwen2Config(**CONFIG, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, rope_parameters=rope)
    )
    nn.init.normal_(model.model.embed_tokens.weight, std=0.08)
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    progress = work / "text.pt"
    fit(
        model,
        lambda rng, _: losses(model, tokenizer, rng),
        matrices=matrices,
        steps=STEPS,
        lr=3e-3,
        checkpoint=progress,
    )

    model.half().save_pretrained(output)
    # The answers have capitals, but the prompts had few. So once it is trained, it reads everything in lower case.
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(output)
    published = {"architectures": ["Fast_dLLM_QwenForCausalLM"], "model_type": "Fast_dLLM_Qwen", "bd_size": BLOCK}
    published["mask_token_id"] = tokenizer.convert_tokens_to_ids(MASK)
    write_json(output / "config.json", read_json(output / "config.json") | published)
    write_json(output / "omni_defaults.json", {"format_version": 1, "torch_dtype": "float32", "upsampling": UPSAMPLING})


if __name__ == "__main__":
    tyro.cli(main)
