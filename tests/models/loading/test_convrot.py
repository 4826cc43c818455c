"""ConvRot checkpoints, against stock diffusers on the weights that comfy-kitchen dequantizes."""

import json
import shutil
from unittest import mock

import diffusers
import pytest
import torch
from comfy_kitchen.tensor.awq_w4a16 import TensorCoreAWQW4A16Layout as Int4Layout
from comfy_kitchen.tensor.int8 import TensorWiseINT8Layout as Int8Layout
from safetensors.torch import load_file, save_file
from torch import nn

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.convrot import adopt_convrot
from omni_models.loading.files import WeightFiles
from omni_models.loading.keys import KeyMap
from omni_models.runtime.ranks import PendingGather
from omni_pipelines import CheckpointError, Parallelism, TextPipeline, render_batch
from tests.helpers.checkpoints import WEIGHTS, assert_close, assert_differs, load, quiet, seeded, write_adapter
from tests.helpers.convrot import CONVROT, INT4, INT8, int4_tensors, int8_tensors, mark, write_convrot

IMAGE = {"prompt": "a cube", "height": 32, "width": 48, "num_inference_steps": 2, "output_type": "latent"}
UP = "layers.0.mlp_moe_gen.up_proj"


def sylvester(size):
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs) / size**0.5


def dequantized(weight, weight_scale, comfy_quant, weight_zeros=None):
    content = json.loads(bytes(comfy_quant.tolist()))
    if content["format"] == "int8_tensorwise":
        rotation = {name: value for name, value in content.items() if name.startswith("convrot")}
        params = Int8Layout.Params(weight_scale, torch.float32, tuple(weight.shape), **rotation)
        return Int8Layout.dequantize(weight, params)
    size, shape = content.get("group_size", 32), tuple(content["orig_shape"])
    params = Int4Layout.Params(weight_scale.float(), torch.float32, shape, zeros=weight_zeros.float(), group_size=size)
    rotated = Int4Layout.dequantize(weight, params)
    return rotated @ torch.block_diag(*[sylvester(size)] * (shape[1] // size))


def dequantized_copy(folder):
    stored = load_file(folder / CONVROT)
    for name in [key.removesuffix("comfy_quant") for key in stored if key.endswith("comfy_quant")]:
        parts = [part for part in ("weight", "weight_scale", "weight_zeros", "comfy_quant") if name + part in stored]
        stored[f"{name}weight"] = dequantized(**{part: stored.pop(name + part) for part in parts})
    copy = shutil.copytree(folder, folder.with_name("dequantized"))
    (copy / CONVROT).unlink()
    save_file(stored, copy / WEIGHTS)
    return copy


def draw(pipeline):
    return pipeline(**IMAGE, generator=seeded(), recipe="diffusers").images


def by_comfy_kitchen(weight, **options):
    values, params = Int8Layout.quantize(weight, **options)
    content = {"format": "int8_tensorwise", "convrot": params.convrot}
    return {"weight": values, "weight_scale": params.scale, "comfy_quant": mark(content)}


LAYOUTS = {
    "int8 in groups of 256": lambda weight: by_comfy_kitchen(weight, per_channel=True, convrot=True),
    "int8 without a rotation": lambda weight: by_comfy_kitchen(weight, per_channel=True),
    "int8 with one scale": by_comfy_kitchen,
    "int4 in groups of 32": int4_tensors,
    "int4 in groups of 128": lambda weight: int4_tensors(weight, INT4 | {"group_size": 128}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_linear_matches_comfy_kitchen(layout, tmp_path):
    tensors = LAYOUTS[layout](torch.randn(40, 512)) | {"bias": torch.randn(40)}
    save_file({f"0.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    files, model = WeightFiles(tmp_path, "model"), nn.Sequential(nn.Linear(512, 40, device="meta"))
    marks = adopt_convrot(model, files, KeyMap({}))
    model.requires_grad_(False).load_state_dict(files.read(files.shapes.keys() - marks), assign=True)

    x, bias = torch.randn(2, 3, 512), tensors.pop("bias")
    expected = x @ dequantized(**tensors).T + bias
    assert_close(model(x), expected, 1e-5)
    assert_close(model.bfloat16()(x.bfloat16()), expected, 1e-2)


@pytest.mark.parametrize(
    ("family", "bits", "prefixes"),
    [("nano", 8, ("layers.",)), ("nano", 4, ("layers.",)), ("edge", 4, ("layers.1.", "time_embedder.", "proj_out."))],
)
def test_images_match_diffusers(folder_of, tmp_path, family, bits, prefixes):
    folder = write_convrot(shutil.copytree(folder_of(family), tmp_path / "copy"), bits, prefixes)
    stock = quiet(diffusers.Cosmos3OmniPipeline.from_pretrained(dequantized_copy(folder)))
    expected = stock(**IMAGE, generator=seeded(), num_frames=1).video
    assert_close(draw(load(folder)), expected)
    assert_close(draw(load(folder, low_memory=True)), expected)
    assert_close(draw(load(folder, torch_dtype=torch.bfloat16)), expected, 0.1)


def test_it_goes_with_a_lora_compile_the_reasoner_and_a_batch(folder, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", folder, ["add_q_proj", "up_proj"])
    plain = dequantized_copy(write_convrot(folder, 4))
    pipeline = load(folder, lora={adapter: 1.0})
    assert_close(draw(pipeline), draw(load(plain, lora={adapter: 1.0})))
    assert_differs(draw(pipeline), draw(load(plain)))
    with pytest.raises(ValueError, match="cannot be fused into quantized"):
        pipeline.fuse_lora()
    assert_close(draw(load(folder).compile(backend="aot_eager")), draw(load(plain)))

    reasoners = (TextPipeline.from_pretrained(plain), TextPipeline.from_pretrained(folder))
    expected, actual = (llm([[1, 2, 3]], max_new_tokens=6).token_ids for llm in reasoners)
    assert actual == expected
    jobs = [{"prompt": "a cube", "height": 32, "width": 32, "num_inference_steps": 1}]
    render_batch(jobs, tmp_path / "renders", model=folder)
    assert list((tmp_path / "renders").glob("*.png"))


@pytest.mark.parametrize("quantized", ["layers.0.", "layers.1."])
def test_sharded_layers_may_differ_in_their_formats(folder, quantized):
    path = write_convrot(folder, 8, (quantized,)) / "transformer"
    alone = mock.Mock(rank=0, size=1, group_size=1, device=torch.device("cpu"))
    alone.all_gather = lambda share: PendingGather(share[None], mock.Mock())
    with mock.patch("omni_models.cosmos3.transformer.Ranks", return_value=alone):
        sharded = Cosmos3VFMTransformer.from_pretrained(path, parallel=Parallelism(shard_weights=True))
    whole = Cosmos3VFMTransformer.from_pretrained(path)
    for filled, expected in zip(sharded.shards.filled(sharded.gen_layers), whole.gen_layers, strict=True):
        torch.testing.assert_close(filled.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_file_is_found_under_any_name(folder):
    published = (folder / WEIGHTS).read_bytes()
    original = draw(load(folder))
    expected = draw(load(write_convrot(folder, 8)))

    (folder / "transformer/._from_a_mac.safetensors").write_bytes(b"\0\5\26\7")
    index = folder / f"{WEIGHTS}.index.json"  # A download that excludes the shards still brings it.
    index.write_text('{"weight_map": {"norm.weight": "diffusion_pytorch_model-00001-of-00007.safetensors"}}')
    assert_close(draw(load(folder)), expected)
    index.unlink()

    second = shutil.copy(folder / CONVROT, folder / "transformer/second.safetensors")
    with pytest.raises(CheckpointError, match=r"several quantized transformers .*second"):
        load(folder)
    second.unlink()

    (folder / WEIGHTS).write_bytes(published)
    with pytest.warns(UserWarning, match=r"convrot\.safetensors is not read"):
        assert_close(draw(load(folder)), original)
    (folder / CONVROT).replace(folder / WEIGHTS)  # as ComfyUI's users do
    assert_close(draw(load(folder)), expected)


FAULTS = {
    "of the format 'nvfp4'": {"comfy_quant": mark({"format": "nvfp4"})},
    "not valid JSON": {"comfy_quant": torch.tensor([123, 255], dtype=torch.uint8)},
    "at most 4096 bytes": {"comfy_quant": mark(INT8 | {"note": "x" * 5000})},
    "groups of 32 columns. That should be a power of 4": {"comfy_quant": mark(INT8 | {"convrot_groupsize": 32})},
    "divides its 64 columns": {"comfy_quant": mark({"format": "int8_tensorwise", "params": {"convrot": True}})},
    "lacks an int8 weight": {"weight": torch.zeros(96, 64)},
    "missing .*weight_zeros.* misshapen": {"comfy_quant": mark(INT4)},
    "unexpected .*pre_quant_scale": {"pre_quant_scale": torch.ones(64)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_layer_is_named(folder, message):
    tensors = int8_tensors(torch.randn(96, 64)) | FAULTS[message]
    save_file(load_file(folder / WEIGHTS) | {f"{UP}.{name}": x for name, x in tensors.items()}, folder / CONVROT)
    (folder / WEIGHTS).unlink()
    with pytest.raises(CheckpointError, match=message) as caught:
        load(folder)
    assert UP in str(caught.value)


def test_it_is_neither_quantized_again_nor_saved(folder, tmp_path):
    write_convrot(folder, 8)
    with pytest.raises(ValueError, match="this one is in ConvRot"):
        load(folder, quantize="int8-dynamic")
    with pytest.raises(ValueError, match="ConvRot weights cannot be saved"):
        load(folder).save_pretrained(tmp_path / "saved")
