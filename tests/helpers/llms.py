"""Tiny random language models, written by transformers, which is the oracle."""

from functools import cache

import torch
import transformers

from omni_pipelines.kv.manager import PagedManager
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.text.scheduler import Scheduler
from tests.helpers.checkpoints import edit_json, make_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.15}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
MASK = "|<MASK>|"


def _build(family, sizes):
    if family == "llama":
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, rope_parameters=LLAMA3, attention_bias=True)
        )
    if family in ("qwen2", "dllm"):
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, tie_word_embeddings=family == "qwen2"))
    if family == "qwen3":
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, head_dim=24))
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3VLConfig(
        text_config=sizes | {"head_dim": 16, "rope_parameters": rope}, vision_config=vision
    )
    return transformers.Qwen3VLForConditionalGeneration(config)


def write_llm(folder, family, **changes):
    torch.manual_seed(1)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([MASK], special_tokens=True)
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    model = _build(family, TINY | ends | {"vocab_size": len(tokenizer) + 5} | changes)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    if family == "dllm":
        model.lm_head.weight.data *= 3  # so that confidences spread around the thresholds
    model.save_pretrained(folder, max_shard_size="300KB")
    tokenizer.save_pretrained(folder)
    if family == "dllm":
        published = {"architectures": ["Fast_dLLM_QwenForCausalLM"], "model_type": "Fast_dLLM_Qwen", "bd_size": 32}
        published["auto_map"] = {"AutoConfig": "configuration.Fast_dLLM_QwenConfig"}
        edit_json(folder / "config.json", **published, mask_token_id=tokenizer.convert_tokens_to_ids(MASK))
    return folder


@cache
def stock_llm(folder):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def greedy(folder, prompt, count, **options):
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return stock_llm(folder).generate(ids, **options)[0, len(prompt) :].tolist()


def random_ids(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(600, (length,), generator=generator).tolist() for length in lengths]


def force_suspensions(monkeypatch, *, evict):
    """Before every pass. With `evict` the pages also leave the device, unless the last pass only made up for that."""
    plan, last = Scheduler.plan, {}

    def suspending(scheduler):
        scheduler.retire()
        drafts = {request: request.decoding.draft for request in scheduler.running}
        progressed = any(draft != last.get(request, []) for request, draft in drafts.items())
        last.update(drafts)
        while scheduler.running and (progressed or not evict):
            scheduler.suspend_youngest()
        while evict and progressed and scheduler.cache.evict(held=True):
            pass
        return plan(scheduler)

    monkeypatch.setattr(Scheduler, "plan", suspending)


def poison_new_pages(monkeypatch):
    """NaN wherever nothing was written yet."""
    allocate, device_page = PagePool._allocate, PagedManager._device_page

    def poisoned(manager):
        place = device_page(manager)
        manager.pool.write(place.page, torch.full(manager.pool.shape[:5], torch.nan))
        return place

    monkeypatch.setattr(PagePool, "_allocate", lambda pool, pages: allocate(pool, pages).fill_(torch.nan))
    monkeypatch.setattr(PagedManager, "_device_page", poisoned)
