"""A LoRA for the tiny Nano-shaped checkpoint, under the published names."""

import torch

TEXT_TOWER = {"self_attn.to_k": 32, "self_attn.to_v": 32}  # the output width of each layer
GENERATION_TOWER = {"self_attn.add_q_proj": 64, "mlp_moe_gen.up_proj": 96}


def random_adapter(seed, targets=TEXT_TOWER | GENERATION_TOWER):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for layer in range(3):
        for name, width in targets.items():
            tensors[f"layers.{layer}.{name}.lora_A.weight"] = 0.2 * torch.randn(2, 64, generator=generator)
            tensors[f"layers.{layer}.{name}.lora_B.weight"] = 0.2 * torch.randn(width, 2, generator=generator)
    return tensors
