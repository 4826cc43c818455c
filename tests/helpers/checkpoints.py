"""Tiny random checkpoints of each family's shape, written by stock diffusers, which is the oracle."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from benchmarks.captions import caption
from benchmarks.configs import DISTILLED_SIGMAS, SCHEDULER
from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.comparison import relative_error

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Qwen's rule for splitting text, under which a token can span the end of the template and the start of a message.
SPLIT = PRETOKENIZE_REGEX
TINY = {
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rope_axes_dim": [4, 2, 2],
    "latent_channel": 6,
    "patch_latent_dim": 24,
}
SOUND = {"sound_gen": True, "sound_dim": 4}
ACTION = {"action_gen": True, "action_dim": 32}
SHAPES = {
    "nano": SOUND | ACTION,
    "super": {"num_attention_heads": 8, "num_key_value_heads": 1} | SOUND | ACTION,  # heads wider than the model
    "edge": ACTION
    | {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e8},
    "distilled": {"base_fps": 16},
}
# These have a sound encoder too. The published Edge has no sound, but its layers differ from Nano's.
SHAPES |= {f"hearing-{family}": SHAPES[family] | SOUND for family in ("nano", "edge")}
SOUND_ENCODER = {"enc_dim": 4, "enc_intermediate_dim": 8, "enc_num_blocks": 1, "enc_latent_dim": 8}

WORLD_SIGMAS = [1.0, 15 / 16, 5 / 6, 5 / 8]
WORLD_STATISTICS = "cosmos3_nano_sim_bimanual_action_sources/statistics.json"
WORLD_DOMAINS = {"agibotworld": 15, "camera_pose": 2, "hand_pose": 3, "abc_yam": 16}
WORLDS = {  # with windows so short that they slide within a few chunks
    "bimanual": {
        "chunk_size": 2,
        "window_frames": 5,
        "sink_frames": 1,
        "conditioning": {
            "schema_version": 5,
            "action_tokens_per_frame": 4,
            "default_embodiment": "agibotworld",
            "embodiments": {name: {"domain_id": id, "input_action_dim": 59} for name, id in WORLD_DOMAINS.items()},
            "layout": {"id": "unified_v1"},
            "normalizer": {"method": "global_asinh_unified_v1", "source": {"artifact_path": WORLD_STATISTICS}},
        },
    },
    "sim-transfer": {
        "chunk_size": 1,
        "window_frames": 4,
        "sink_frames": 1,
        "conditioning": {"mode": "control_video", "hints": ["edge", "blur", "depth", "seg"], "no_eviction": True},
    },
}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLIT), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([json.dumps(caption(6)), "user\n\n" * 50], trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|vision_start|>"])
    tokenizer.add_tokens(["<think>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)


def perturbed(model):
    """Norm weights start at one and some embeddings at zero, which would hide a swap or an omission."""
    for name, weight in model.named_parameters():
        if "norm" in name or "modality_embed" in name:
            weight.data += 0.3 * torch.randn_like(weight)
        elif name.startswith("action_proj"):
            weight.data *= 0.15
    return model.eval()


def make_vae(**overrides):
    statistics = {"latents_mean": (0.3 * torch.randn(6)).tolist(), "latents_std": (0.5 + torch.rand(6)).tolist()}
    config = {"base_dim": 8, "z_dim": 6, "num_res_blocks": 1, "is_residual": True, "scale_factor_spatial": 16}
    patches = {"in_channels": 12, "out_channels": 12, "patch_size": 2}
    return perturbed(diffusers.AutoencoderKLWan(**config | patches | statistics | overrides))


def write_checkpoint(folder, family):
    if family in WORLDS:
        return write_world_checkpoint(folder, family)
    torch.manual_seed(len(family))
    tokenizer = make_tokenizer()
    transformer = perturbed(diffusers.Cosmos3OmniTransformer(**TINY | SHAPES[family], vocab_size=len(tokenizer)))
    sound = None
    if "sound_gen" in SHAPES[family]:
        encoder = SOUND_ENCODER if family.startswith("hearing") else {"encoder_enabled": False}
        sound = diffusers.Cosmos3AVAEAudioTokenizer(vocoder_input_dim=4, dec_dim=2, **encoder)
    scheduler = diffusers.UniPCMultistepScheduler(**SCHEDULER)
    if family == "distilled":
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
        scheduler.register_to_config(fixed_step_sampler_config={"sample_type": "sde", "t_list": DISTILLED_SIGMAS})
    flags = {"default_use_system_prompt": family != "edge", "use_native_flow_schedule": family == "edge"}
    parts = (transformer, tokenizer, make_vae(), scheduler, sound)
    diffusers.Cosmos3OmniPipeline(*parts, enable_safety_checker=False, **flags).save_pretrained(folder)
    return folder


def write_world_checkpoint(folder, family):
    """Nano's layers under a causal checkpoint's config. Sim-Transfer has no action head."""
    torch.manual_seed(len(family))
    tokenizer, takes_actions = make_tokenizer(), family == "bimanual"
    head = {"action_gen": True, "action_dim": 64} if takes_actions else {}
    transformer = perturbed(diffusers.Cosmos3OmniTransformer(**TINY | head, vocab_size=len(tokenizer)))
    parts = (transformer, tokenizer, make_vae(), diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True))
    diffusers.Cosmos3OmniPipeline(*parts, None, enable_safety_checker=False).save_pretrained(folder)

    sampler = {"sample_type": "sde", "num_train_timesteps": 1000, "t_list": WORLD_SIGMAS}
    block = {"schema_version": 1, "attention_mode": "three_way", "fixed_step_sampler_config": sampler} | WORLDS[family]
    marks = {"joint_attn_implementation": "three_way", "video_temporal_causal": True}
    edit_json(folder / "transformer/config.json", cosmos3_nano_sim_bimanual=block, **marks)
    kind = "Bimanual" if takes_actions else "Transfer"
    edit_json(folder / "model_index.json", _class_name=f"Cosmos3NanoSim{kind}Pipeline")
    if takes_actions:
        statistics = {"q01": (-0.5 - torch.rand(59)).tolist(), "q99": (0.2 + torch.rand(59)).tolist()}
        (folder / WORLD_STATISTICS).parent.mkdir()
        (folder / WORLD_STATISTICS).write_text(json.dumps({"global": statistics}))
    return folder


def replace_weights(folder, tensors):
    """Through a new file, since the old one may still be mapped."""
    new = (folder / WEIGHTS).with_suffix(".new")
    save_file(tensors, new)
    new.replace(folder / WEIGHTS)


def write_fp8(folder, *, first_steps, last_steps):
    """Quantizes a checkpoint in place, in ModelOpt's layout. Returns the weights as they dequantize."""
    stored = load_file(folder / WEIGHTS)
    dequantized = dict(stored)
    for key, weight in [(key, x) for key, x in stored.items() if key.startswith("layers.") and x.ndim == 2]:
        name, scale = key.removesuffix("weight"), weight.abs().max() / 448
        stored[key] = (weight / scale).to(torch.float8_e4m3fn)
        dequantized[key] = stored[key].float() * scale
        stored |= {f"{name}weight_scale": scale, f"{name}input_scale": torch.tensor([0.03])}
        for end in ("weight_quantizer._amax", "weight_quantizer._scale", "input_quantizer._amax"):
            stored[name + end] = torch.ones(())
    replace_weights(folder, stored)
    policy = {
        "default_mode": "native",
        "first_steps": {"count": first_steps, "mode": "a16"},
        "last_steps": {"count": last_steps, "mode": "a16"},
    }
    config = {"quant_method": "modelopt", "quant_algo": "FP8", "runtime": {"diffusion_step_policy": policy}}
    edit_json(folder / "transformer/config.json", quantization_config=config)
    return dequantized


def write_adapter(folder, checkpoint, targets):
    peft = pytest.importorskip("peft")
    transformer = diffusers.Cosmos3OmniTransformer.from_pretrained(checkpoint / "transformer")
    transformer.add_adapter(peft.LoraConfig(target_modules=targets, r=4, init_lora_weights=False))
    transformer.save_lora_adapter(folder)
    return folder


def load(folder, kind=Cosmos3ImagePipeline, **options):
    return quiet(kind.from_pretrained(folder, **options))


def quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_close(actual, expected, tolerance=1e-4):
    assert relative_error(actual, expected) <= tolerance


def assert_differs(actual, other):
    assert relative_error(actual, other) > 1e-3


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
