"""Chats with images, and the same as inputs for transformers, whose own processor classes need torchvision."""

import json
import shutil
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.helpers.checkpoints import WEIGHTS, edit_json, replace_weights
from tests.helpers.llms import CLIPS, PICTURES, QWEN3_TOWER, add_marks, stock_llm, write_preprocessors

EDGE_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
EDGE_TOWER |= {"num_patches": 9}


def noise_picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def chat_about(*things):
    kinds = {str: "text", Image.Image: "image", list: "video"}
    return [{"role": "user", "content": [{"type": kinds[type(x)], kinds[type(x)]: x} for x in things]}]


def _patches(family, pictures, size):
    kind = transformers.Cosmos3EdgeImageProcessorPil if family == "edge" else transformers.Qwen2VLImageProcessorPil
    output = kind(**PICTURES | {"size": dict(size)}, patch_size=2)(pictures, return_tensors="pt")
    return output["pixel_values"], output["image_grid_thw"]


def _clip_patches(family, frames):
    """The frames are at a size that needs no resizing. An image's patch has it twice, and a video's has two frames."""
    patches, grids = _patches(family, frames, CLIPS["size"])
    if family == "edge":
        return patches, torch.tensor([[len(frames), *grids[0, 1:]]])
    single = patches.view(len(frames), -1, 3, 2, 4)[:, :, :, 0]  # [frames, patches, channel, pixels]
    padded = torch.cat([single, single[-1:]]) if len(frames) % 2 else single
    paired = torch.stack([padded[::2], padded[1::2]], 3)
    return paired.flatten(2).flatten(0, 1), torch.tensor([[len(paired), *grids[0, 1:]]])


def oracle_inputs(folder, family, chat):
    """For a chat of one message with at most one video, whose frames are half a second apart."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "text_tokenizer" if "-" not in family else folder)
    text, pictures, inputs = "", [], {}

    def span(kind, count):
        return f"<|vision_start|>{f'<|{kind}_pad|>' * int(count // 4)}<|vision_end|>"

    for part in chat[0]["content"]:
        if part["type"] == "text":
            text += part["text"]
        elif part["type"] == "image":
            pictures.append(part["image"])
            inputs["pixel_values"], inputs["image_grid_thw"] = _patches(family, pictures, PICTURES["size"])
            text += span("image", inputs["image_grid_thw"][-1].prod())
        else:
            inputs["pixel_values_videos"], inputs["video_grid_thw"] = _clip_patches(family, part["video"])
            groups, rows, columns = inputs["video_grid_thw"][0].tolist()
            last = (len(part["video"]) - 1) / 2
            times = [n / 2 if family == "edge" else (n + min(n + 0.5, last)) / 2 for n in range(groups)]
            stamped = "".join(f"<{time:.1f} seconds>{span('video', rows * columns)}" for time in times)
            text += span("video", groups * rows * columns) if family.startswith("qwen2") else stamped
            if family == "qwen2.5-vl":
                inputs["second_per_grid_ts"] = torch.tensor([1.0])
    messages = [{"role": "user", "content": text}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    picture_id, clip_id = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == picture_id) + 2 * (ids == clip_id)}


@cache
def stock_seer(folder):
    return stock_llm(folder / "twin" if (folder / "twin").exists() else folder)


def write_seeing_cosmos3(blind, folder, family):
    """A Cosmos3 folder with a vision encoder in the published layout, and in `twin` transformers' model of it."""
    torch.manual_seed(2)
    shutil.copytree(blind, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "text_tokenizer")
    marks = add_marks(tokenizer)
    tokenizer.save_pretrained(folder / "text_tokenizer")
    weights = load_file(folder / WEIGHTS)
    for key in ("embed_tokens.weight", "lm_head.weight"):
        weights[key] = torch.cat([weights[key], weights[key][: len(tokenizer) - len(weights[key])].flip(1)])
    replace_weights(folder, weights)
    edit_json(folder / "transformer/config.json", vocab_size=len(tokenizer))

    config = json.loads((folder / "transformer/config.json").read_text())
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text = {name: config[name] for name in (*names, "num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act")}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": config["rope_theta"], "mrope_section": [4, 2, 2]}
    is_edge = family == "edge"
    kind = getattr(transformers, f"Cosmos3{'Edge' if is_edge else 'Omni'}ForConditionalGeneration")
    tower = (EDGE_TOWER if is_edge else QWEN3_TOWER) | {"patch_size": 2}
    extra = {"projector_hidden_size": 40} if is_edge else {}
    model = kind(kind.config_class(text_config=text, vision_config=tower, **marks, **extra))

    renames = {"model.language_model.": "", "q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out"}
    renames |= {"q_norm": "norm_q", "k_norm": "norm_k", "fc1": "up_proj", "fc2": "down_proj"}
    vision = {}
    for key, weight in model.state_dict().items():
        if ".visual." in key or ".projector." in key:
            vision[key if is_edge else key.removeprefix("model.visual.")] = weight.add_(0.15 * torch.randn_like(weight))
            continue
        for theirs, published in renames.items():
            key = key.replace(theirs, published)
        weight.copy_(weights[key])
    model.save_pretrained(folder / "twin")
    (folder / "vision_encoder").mkdir()
    save_file(vision, folder / "vision_encoder/model.safetensors")
    shutil.copy(folder / "twin/config.json", folder)
    write_preprocessors(folder)
    return folder
