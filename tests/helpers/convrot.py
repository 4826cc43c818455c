"""Checkpoints in the layout of the community's ConvRot files."""

import json

import torch
from safetensors.torch import load_file, save_file

CONVROT = "transformer/Cosmos3 Nano.convrot.safetensors"
INT8 = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
INT4 = {"format": "awq_w4a16"}


def mark(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def int8_tensors(weight, content=INT8):
    scale = weight.abs().amax(1, keepdim=True).float() / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale, "comfy_quant": mark(content)}


def int4_tensors(weight, content=INT4):
    """Any codes will do. The scales keep the weight's magnitude."""
    outputs, inputs = weight.shape
    groups = (inputs // content.get("group_size", 32), outputs)
    return {
        "weight": torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8),
        "weight_scale": (weight.std() * (0.1 + 0.2 * torch.rand(groups))).bfloat16(),
        "weight_zeros": (weight.std() * 0.3 * torch.randn(groups)).bfloat16(),
        "comfy_quant": mark(content | {"orig_shape": [outputs, inputs]}),
    }


def write_convrot(folder, bits, prefixes=("layers.",)):
    """Replaces the transformer's file. As published, the int4 kind keeps attention in int8."""
    torch.manual_seed(bits)
    published = list(folder.glob("transformer/diffusion_pytorch_model*"))
    stored = {key: x for file in published if file.suffix == ".safetensors" for key, x in load_file(file).items()}
    for key, weight in list(stored.items()):
        if key.startswith(prefixes) and weight.ndim == 2:
            tensors = int4_tensors(weight) if bits == 4 and ".mlp" in key else int8_tensors(weight)
            stored |= {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}
    save_file(stored, folder / CONVROT)
    for file in published:
        file.unlink()
    return folder
