"""Tiny random language models, written by transformers, which is the oracle."""

import json
import shutil
from functools import cache, partial

import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_pipelines import KVCacheConfig, TextPipeline
from omni_pipelines.kv.manager import PagedManager
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.text.pooling import Pooling
from omni_pipelines.text.scheduler import TextScheduler
from tests.helpers.checkpoints import edit_json, make_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "initializer_range": 0.15}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
MASK = "|<MASK>|"
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA_NET = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 12}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 40}
HYBRIDS = {  # the class, and the fields
    "qwen3.5": ("Qwen3_5", DELTA_NET),
    "qwen3.5-moe": ("Qwen3_5Moe", DELTA_NET | SHARED_EXPERT),
    "qwen3-next": ("Qwen3Next", DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [1]}),
}

MARKS = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
MARKS |= {"image": "<|image_pad|>", "video": "<|video_pad|>"}
PICTURES = {
    "size": {"shortest_edge": 64, "longest_edge": 480},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.4],
}
CLIPS = {"size": {"shortest_edge": 16, "longest_edge": 2000}}
_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
QWEN3_TOWER = _TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 9}
SEEING = {  # the class, and the fields of the text and of the tower
    "qwen2-vl": ("Qwen2VL", {}, {"depth": 2, "embed_dim": 16, "num_heads": 2, "hidden_size": 64}),
    "qwen2.5-vl": ("Qwen2_5_VL", {}, _TOWER | {"window_size": 8, "fullatt_block_indexes": [1], "tokens_per_second": 3}),
    "qwen3-vl": ("Qwen3VL", {"head_dim": 16}, QWEN3_TOWER),
    "qwen3-vl-moe": ("Qwen3VLMoe", {"head_dim": 16, **EXPERTS}, QWEN3_TOWER),
}
SEEING_HYBRIDS = {
    "qwen3.5-vl": (*HYBRIDS["qwen3.5"], _TOWER | {"num_position_embeddings": 9}),
    "qwen3.5-vl-moe": (*HYBRIDS["qwen3.5-moe"], _TOWER | {"num_position_embeddings": 9}),
}


def _build(family, sizes, marks):
    if family == "llama":
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, rope_parameters=LLAMA3, attention_bias=True)
        )
    if family in ("qwen2", "dllm"):
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, tie_word_embeddings=family == "qwen2"))
    if family == "qwen3":
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, head_dim=24))
    if family == "qwen2-moe":
        shared = {"shared_expert_intermediate_size": 40, "mlp_only_layers": [1]}
        return transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**sizes, **EXPERTS, **shared))
    if family == "qwen3-moe":
        config = transformers.Qwen3MoeConfig(**sizes, **EXPERTS, norm_topk_prob=True, decoder_sparse_step=2)
        return transformers.Qwen3MoeForCausalLM(config)
    if family in HYBRIDS:
        name, fields = HYBRIDS[family]
        kind = getattr(transformers, f"{name}ForCausalLM")
        return kind(kind.config_class(**fields | sizes))
    name, text, vision = (SEEING | SEEING_HYBRIDS)[family]
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2] if family in SEEING else [2, 1, 1]}
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    text = sizes | text | {"rope_parameters": rope}
    vision = {"patch_size": 2, "initializer_range": 0.15} | vision
    return kind(kind.config_class(text_config=text, vision_config=vision, **marks))


def add_marks(tokenizer):
    """Returns the config's keys for them."""
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    return {f"{name}_token_id": tokenizer.convert_tokens_to_ids(text) for name, text in MARKS.items()}


def write_preprocessors(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps(PICTURES))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(CLIPS))


def write_llm(folder, family, **changes):
    torch.manual_seed(1)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([MASK], special_tokens=True)
    marks = add_marks(tokenizer) if family in SEEING | SEEING_HYBRIDS else {}
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    depth = {"num_hidden_layers": 4} if family in HYBRIDS | SEEING_HYBRIDS else {}
    model = _build(family, TINY | depth | ends | {"vocab_size": len(tokenizer) + 5} | changes, marks)
    if marks:
        write_preprocessors(folder)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
        if name.endswith("A_log"):  # At transformers' own rates, a state is forgotten within a few tokens.
            weight.data.uniform_(-5, 0)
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


def _progress(request):
    """A pooling request writes nothing, so it counts as having got on once it has started, and with each row."""
    is_pooling = isinstance(request.decoding, Pooling)
    return [len(request.decoding.rows)] if is_pooling else request.decoding.draft


def force_suspensions(monkeypatch, *, evict):
    """Before every pass. With `evict` the pages also leave the device, unless the last pass only made up for that."""
    plan, last = TextScheduler.plan, {}

    def suspending(scheduler):
        scheduler.retire()
        drafts = {request: _progress(request) for request in scheduler.running}
        progressed = any(draft != last.get(request, []) for request, draft in drafts.items())
        last.update(drafts)
        while scheduler.running and (progressed or not evict):
            scheduler.suspend_youngest()
        while evict and progressed and scheduler.cache.evict(held=True):
            pass
        return plan(scheduler)

    monkeypatch.setattr(TextScheduler, "plan", suspending)


def poison_new_pages(monkeypatch):
    """NaN wherever nothing was written yet."""
    allocate, device_page = PagePool._allocate, PagedManager._device_page

    def poisoned(manager):
        place = device_page(manager)
        manager.pool.write(place.page, torch.full(manager.pool.shape[:5], torch.nan))
        return place

    monkeypatch.setattr(PagePool, "_allocate", lambda pool, pages: allocate(pool, pages).fill_(torch.nan))
    monkeypatch.setattr(PagedManager, "_device_page", poisoned)


def oracle_logits(model, inputs, count):
    """[count, vocabulary], along transformers' own greedy answer."""
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    options |= {"attention_mask": torch.ones_like(inputs["input_ids"])}
    return torch.cat(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)


def assert_logits_match(steps, logits, tolerance=1e-4):
    """`steps` are the `logprobs` of one greedy answer."""
    expected = logits.log_softmax(-1)
    assert [step.token_id for step in steps] == expected.argmax(-1).tolist()
    for step, row in zip(steps, expected, strict=True):
        actual = torch.tensor([step.logprob, *step.top.values()])
        wanted = row[[step.token_id, *step.top]]
        assert (actual - wanted).norm() <= tolerance * wanted.norm()


def load_llm(folder, cache=None, **options):
    return TextPipeline.from_pretrained(folder, kv_cache_config=KVCacheConfig(**cache or {}), **options)


def in_every_state(folder, check, monkeypatch):
    """Cold, from a cached prefix, in chunks, and suspended before each pass."""

    load = partial(load_llm, folder, {"tokens_per_block": 8})
    poison_new_pages(monkeypatch)
    llm = load()
    check(llm), check(llm)
    assert llm.kv_cache_stats.reused_tokens > 8 and llm.kv_cache_stats.used_pages == 0
    check(load(max_batch_tokens=5))
    force_suspensions(monkeypatch, evict=True)
    check(suspended := load(max_batch_tokens=9))
    assert suspended.kv_cache_stats.suspensions


def rewritten(folder, target, change):
    """A copy whose weights are `change(weights)`."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("model*.safetensors*"))
    weights = {key: x for path in folder.glob("*.safetensors") for key, x in load_file(path).items()}
    save_file({key: x.contiguous() for key, x in change(weights).items()}, target / "model.safetensors")
    return target
