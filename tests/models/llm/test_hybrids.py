"""Qwen3-Next and Qwen3.5 against transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

from omni_models.loading.files import CheckpointError
from omni_models.vision.spec import VisionSpec, family_of
from omni_models.vision.tower import VisionTower
from omni_pipelines.text.folder import build_empty
from tests.helpers.backends import use_torch_versions
from tests.helpers.checkpoints import edit_json
from tests.helpers.hybrids import Sequences, load_model
from tests.helpers.llms import HYBRIDS, SEEING_HYBRIDS, random_ids, rewritten, stock_llm, write_llm


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_llm(tmp_path_factory.mktemp(family), family) for family in HYBRIDS | SEEING_HYBRIDS}


def stock_logits(folder, ids):
    with torch.no_grad():
        return stock_llm(folder)(torch.tensor([ids])).logits[0]


def assert_matches_transformers(folder, like=None):
    """Three texts go through prefills, chunks and decoding, in batches that mix those."""
    texts = random_ids(140, 9, 3)
    sequences, logits = Sequences(load_model(folder), 3), [[], [], []]
    for counts in {0: 70, 1: 2}, {2: 1, 1: 5, 0: 1}, {1: 1, 0: 1, 2: 1}, {0: 68, 2: 1}, {1: 1}:
        new_ids = {at: texts[at][sequences.lengths[at] :][:count] for at, count in counts.items()}
        for at, own in sequences.extend(new_ids).items():
            logits[at].append(own)
    for ids, parts in zip(texts, logits, strict=True):
        torch.testing.assert_close(torch.cat(parts), stock_logits(like or folder, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", HYBRIDS | SEEING_HYBRIDS)
def test_logits_equal_transformers(folders, family):
    assert_matches_transformers(folders[family])


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_published_head_sizes(tmp_path, backend, monkeypatch):
    if backend == "torch":
        use_torch_versions(monkeypatch)
    sizes = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    assert_matches_transformers(write_llm(tmp_path, "qwen3.5", **sizes, **layers))


def test_gated_attention_without_any_delta_net_is_not_taken_for_plain_attention(tmp_path):
    """Every layer has pages and RoPE turns whole heads, so only the layers' options keep it from the native stack."""
    plain = {"layer_types": ["full_attention"] * 4, "partial_rotary_factor": 1.0}
    assert_matches_transformers(write_llm(tmp_path, "qwen3.5", **plain))


def test_yarn_stretches_only_the_pairs_that_turn(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
    assert_matches_transformers(write_llm(tmp_path, "qwen3-next", rope_parameters=yarn))


@pytest.mark.parametrize("family", ["qwen3.5-vl-moe", "qwen3-next"])
@pytest.mark.parametrize("layout", ["stacked", "separate"])
def test_both_layouts_of_the_experts_load_and_the_draft_layer_is_ignored(folders, tmp_path, family, layout):
    def relaid(_):
        weights = stock_llm(folders[family]).state_dict() | {"mtp.fc.weight": torch.ones(3, 3)}
        stacks = [key for key in weights if ".experts." in key]
        assert stacks
        for key in stacks if layout == "separate" else ():
            prefix, name = key.rsplit(".", 1)
            names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
            for expert, weight in enumerate(weights.pop(key)):
                parts = zip(names, weight.chunk(len(names)), strict=True)
                weights |= {f"{prefix}.{expert}.{part}.weight": x.clone() for part, x in parts}
        return weights

    assert_matches_transformers(rewritten(folders[family], tmp_path / "copy", relaid), like=folders[family])


@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.bfloat16, None), (torch.float32, "int8"), (torch.float32, "int8-dynamic")]
)
def test_lower_precision_stays_near_and_keeps_the_decay_in_float32(folders, dtype, quantize):
    model, (ids,) = load_model(folders["qwen3.5"], dtype, quantize), random_ids(40)
    mixer = model.layers[0].linear_attn
    assert mixer.A_log.dtype == mixer.dt_bias.dtype == torch.float32
    weight = mixer.in_proj_qkv.weight
    is_quantized = type(weight) is not nn.Parameter or weight.dtype == torch.int8
    assert is_quantized == (quantize is not None)
    expected = stock_logits(folders["qwen3.5"], ids)
    assert (Sequences(model, 1).extend({0: ids})[0] - expected).norm() < 0.15 * expected.norm()


def test_qwen3_6_27b_has_exactly_the_weights_of_transformers_model(tmp_path):
    text = {"vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    text |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262144}
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_conv_kernel_dim": 4}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25}
    text |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16, "pad_token_id": None}
    text |= {"attn_output_gate": True, "output_gate_type": "swish", "mtp_num_hidden_layers": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10**7, "mrope_section": [11, 11, 10]}
    vision = {"model_type": "qwen3_5", "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    vision |= {"out_hidden_size": 5120, "num_position_embeddings": 2304, "deepstack_visual_indexes": []}
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    config |= {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model, spec = build_empty(tmp_path), VisionSpec.read(tmp_path, config, family_of(config))
    with torch.device("meta"):
        tower = VisionTower(spec, config)
        stock = transformers.Qwen3_5ForConditionalGeneration(transformers.AutoConfig.from_pretrained(tmp_path))
    keys = replace(model.keys, prefix="model.language_model.")
    shapes = {keys.published(name): weight.shape for name, weight in model.named_parameters()}
    shapes |= {f"model.{name}": weight.shape for name, weight in tower.named_parameters()}
    assert shapes == {name: weight.shape for name, weight in stock.state_dict().items()}
    assert torch.equal(model.frequencies, 1 / 1e7 ** (torch.arange(32) / 32))
    assert (spec.image_token_id, spec.vision_end_token_id) == (248056, 248054)
    assert model.get_preferred_kv_cache_manager_version(config) == "V2"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["Qwen4ExpForConditionalGeneration"]}, "Qwen4 and Qwen4Exp are not supported"),
        ({"architectures": ["Qwen4MoeForCausalLM"]}, "Qwen4 and Qwen4Exp are not supported"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "only full_attention"),
        ({"layer_types": ["sliding_attention"] * 4}, "sliding windows"),
        ({"layer_types": ["full_attention"]}, "each of the 4 layers"),
        ({"layer_types": ["linear_attention"] * 4}, "at least one layer"),
        ({"linear_num_value_heads": 5}, "multiple of `linear_num_key_heads`"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ({"head_dim": 12}, "3 values, which are not pairs"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized checkpoints"),
        ({"linear_key_head_dim": 8}, "linear_attn"),
    ],
)
def test_a_config_that_would_give_other_results_is_refused(folders, tmp_path, changes, cause):
    folder = shutil.copytree(folders["qwen3-next"], tmp_path / "copy")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        load_model(folder)
