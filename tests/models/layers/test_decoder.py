"""Gradients through the decoder layer, against those of diffusers' and transformers' own models."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import omni_kernels as kernels
from omni_models.cosmos3.inputs import Branch, Segment
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.layers.attend import PrefixAttention
from omni_pipelines import TextPipeline
from tests.helpers.checkpoints import assert_close, seeded


@pytest.mark.parametrize(("family", "tokens"), [("qwen3", 9), ("qwen2", 9), ("qwen3", 1100)])
def test_a_language_models_gradients_equal_transformers(llm_folder, family, tokens):
    """From 1,024 tokens on, the norms and the MLP take other routes."""
    ours = TextPipeline.from_pretrained(llm_folder(family)).model.requires_grad_()
    theirs = AutoModelForCausalLM.from_pretrained(llm_folder(family))
    ids = torch.randint(200, (tokens,), generator=seeded())
    attend = PrefixAttention(None, None, kernels.AttentionRows([tokens], None, ids.device), causal=True)

    ours.logits(ours(ids, torch.arange(tokens), [attend] * len(ours.layers))).square().mean().backward()
    theirs(ids[None]).logits.square().mean().backward()
    for name, weight in ours.named_parameters():
        assert_close(weight.grad, theirs.get_parameter(ours.keys.published(name)).grad, 1e-3)


@pytest.mark.parametrize("family", ["nano", "edge"])
@pytest.mark.parametrize("compiled", [False, True])
def test_cosmos3s_gradients_equal_finite_differences(folder_of, family, compiled):
    model = Cosmos3VFMTransformer.from_pretrained(folder_of(family), subfolder="transformer").requires_grad_()
    if compiled:  # Its fixed buffers have no backward pass, so they have to stand aside.
        model.compile(backend="eager")
    ids, latents = torch.randint(500, (2, 7), generator=seeded()), torch.randn(2, 6, 2, 4, 4, generator=seeded())

    def loss():
        branch = Branch(ids, torch.ones_like(ids), (Segment(latents, clean_frames=frozenset({0})),))
        ((velocity,),) = model([branch], torch.tensor([700.0, 200.0]))
        return velocity.double().square().mean()

    loss().backward()
    model.graph_runner = None
    for name in ("text_layers.0.mlp.up_proj", "text_layers.2.self_attn.k_proj", "gen_layers.1.self_attn.q_proj"):
        weight = model.get_submodule(name).weight
        step = 0.01 * weight.grad / weight.grad.norm()
        with torch.no_grad():
            weight += step
            above = loss()
            weight -= 2 * step
            below = loss()
            weight += step
        assert float(above - below) / 0.02 == pytest.approx(float(weight.grad.norm()), rel=0.02)
