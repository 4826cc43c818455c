"""Our path through the Wan VAE, against the stock module's own."""

import weakref

import diffusers
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import configs
from benchmarks.floor import counted_flops
from omni_models.vae import wan as wan_vae
from omni_models.vae import wan_memory, wan_tiles
from omni_models.vae.wan import decode_images, decode_video, encode_video
from omni_models.vae.wan_layers import WanPass, decode_frame, encode_frame
from omni_models.vae.wan_memory import decode_bytes, encode_bytes, tiled_decode_bytes
from tests.helpers.checkpoints import assert_close, make_vae

WAN_2_1 = {"is_residual": False, "patch_size": None, "in_channels": 3, "out_channels": 3, "scale_factor_spatial": 8}
PLAIN_LATENTS = {"latents_mean": [0.0] * 6, "latents_std": [1.0] * 6}
both_layouts = pytest.mark.parametrize("config", [{}, WAN_2_1], ids=["wan-2.2", "wan-2.1"])


@both_layouts
@torch.no_grad()
def test_one_frame(config, monkeypatch):
    monkeypatch.setattr("omni_models.vae.wan_layers._CHANNELS_PER_PART", 12)
    vae, pixels = make_vae(**config), torch.rand(2, 3, 32, 48) * 2 - 1
    latents = vae.encode(pixels[:, :, None]).latent_dist.mode()
    assert_close(encode_frame(vae, pixels), latents[:, :, 0], 1e-5)
    assert_close(decode_frame(vae, latents[:, :, 0]).clamp(-1, 1), vae.decode(latents).sample[:, :, 0], 1e-5)


@both_layouts
@pytest.mark.parametrize("steps_per_chunk", [1, 2, 3, 9])
@torch.no_grad()
def test_a_video_in_chunks_of_any_length(config, steps_per_chunk, monkeypatch):
    monkeypatch.setattr(wan_memory, "steps_per_pass", lambda *_: steps_per_chunk)
    vae, pixels = make_vae(**config, **PLAIN_LATENTS), torch.rand(1, 3, 19, 32, 48) * 2 - 1
    latents = vae.encode(pixels).latent_dist.mode()
    assert_close(encode_video(vae, pixels), latents, 1e-5)
    assert_close(torch.cat(list(decode_video(vae, latents[0]))), vae.decode(latents).sample[0].transpose(0, 1), 1e-5)


def test_a_frame_has_the_stock_gradients():
    vae, pixels = make_vae(), torch.rand(1, 3, 32, 32)
    decode_frame(vae, encode_frame(vae, pixels)).square().mean().backward()
    ours, vae.encoder.conv_in.weight.grad = vae.encoder.conv_in.weight.grad, None
    latents = vae.encode(pixels[:, :, None]).latent_dist.mode()
    raw = vae.decoder(vae.post_quant_conv(latents), feat_cache=[None] * 99, feat_idx=[0], first_chunk=True)
    raw.square().mean().backward()
    assert_close(ours, vae.encoder.conv_in.weight.grad, 1e-3)


def test_a_video_that_runs_out_of_memory_midway_goes_on_in_tiles(monkeypatch):
    vae, latents, decode = make_vae(), torch.randn(6, 4, 2, 3), WanPass.decode
    expected = torch.cat(list(decode_video(vae, latents)))

    def failing_at_the_end(wan_pass, chunk, *, last):
        if last:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return decode(wan_pass, chunk, last=last)

    monkeypatch.setattr(wan_memory, "steps_per_pass", lambda *_: 1)
    monkeypatch.setattr(WanPass, "decode", failing_at_the_end)
    with pytest.warns(UserWarning, match="tiled"):
        chunks = list(decode_video(vae, latents))
    assert [len(chunk) for chunk in chunks] == [1, 4, 4, 1, 1, 1, 1]  # Tiled frames come one by one.
    assert_close(torch.cat(chunks), expected, 1e-5)


@both_layouts
@pytest.mark.parametrize("latent_frames", [1, 3])
@torch.no_grad()
def test_tiles_give_every_pixel_of_the_whole_decode(config, latent_frames, monkeypatch):
    vae, latents = make_vae(**config, **PLAIN_LATENTS), torch.randn(6, latent_frames, 21, 4)
    monkeypatch.setattr(wan_tiles, "TILE_SIDE", 26 * vae.config.scale_factor_spatial // 8)  # off the latents' grid
    monkeypatch.setattr(wan_vae, "free_bytes", lambda device: 0)
    with pytest.warns(UserWarning, match="tiled"):
        tiled = torch.cat(list(decode_video(vae, latents)))
    assert (tiled - vae.decode(latents[None]).sample[0].transpose(0, 1)).abs().max() < 2e-5


class Inverting(diffusers.AutoencoderKLWan):
    def decode(self, latents):
        return super().decode(-latents)

    def encode(self, pixels):
        return super().encode(-pixels)


@pytest.mark.parametrize("way", ["subclass", "attribute"])
@torch.no_grad()
def test_a_vaes_own_methods_run(way):
    plain = make_vae(**PLAIN_LATENTS)
    own = (Inverting if way == "subclass" else diffusers.AutoencoderKLWan).from_config(plain.config)
    own.load_state_dict(plain.state_dict())
    if way == "attribute":  # as `vae.decode = torch.compile(vae.decode)` does
        own.decode, own.encode = (lambda x: plain.decode(-x)), (lambda x: plain.encode(-x))
    pixels, latents = torch.rand(1, 3, 5, 32, 32), torch.randn(2, 6, 2, 2, 2)
    assert_close(encode_video(own, pixels), encode_video(plain, -pixels))
    assert_close(decode_images(own, latents[:, :, :1]), decode_images(plain, -latents[:, :, :1]))
    assert_close(torch.cat(list(decode_video(own, latents[0]))), torch.cat(list(decode_video(plain, -latents[0]))))


@pytest.fixture(scope="module")
def full_size():
    """Meta tensors have sizes but no memory, and take the routes that a GPU's do."""
    with torch.device("meta"):
        return diffusers.AutoencoderKLWan(**configs.VAE).bfloat16().requires_grad_(False)


def test_a_video_takes_less_arithmetic_than_the_stock_decoder(full_size):
    latents = torch.empty(1, 48, 3, 6, 10, dtype=torch.bfloat16, device="meta")
    ours = counted_flops(lambda: WanPass(full_size).decode(latents, last=True))
    assert ours < 0.85 * counted_flops(lambda: full_size.decode(latents))


@pytest.fixture
def fused_norm(monkeypatch):
    """As on a GPU. For meta tensors torch would take it apart, into several tensors in float32."""
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_: torch.empty_like(x))


class PeakBytes(TorchDispatchMode):
    def __init__(self, weights):
        super().__init__()
        self.seen = weakref.WeakSet(weight.untyped_storage() for weight in weights)
        self.held = self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for storage in [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]:
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, count):
        self.held += count
        self.peak = max(self.peak, self.held)


@pytest.mark.parametrize("frames", [1, 189])
@pytest.mark.parametrize(("width", "height"), [(320, 192), (832, 480), (1280, 720)])
def test_the_memory_estimate_covers_the_peak(full_size, fused_norm, width, height, frames, monkeypatch):
    monkeypatch.setattr(wan_vae, "free_bytes", lambda device: 2**40)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: True)  # Meta tensors have no values to be checked for NaN.
    latents = torch.empty(48, min(4, frames // 4 + 1), height // 16, width // 16, device="meta")
    with PeakBytes(full_size.parameters()) as memory:
        for _ in decode_video(full_size, latents):
            pass
    estimate = decode_bytes(full_size.config, height, width, frames, 2)
    assert memory.peak < estimate < 1.2 * memory.peak + 2**27  # A weight's second layout may not meet the peak.


@pytest.mark.parametrize("frames", [1, 13])
def test_the_estimate_for_tiles_covers_the_largest_tile(full_size, fused_norm, frames, monkeypatch):
    windows = wan_tiles._windows
    monkeypatch.setattr(wan_tiles, "_windows", lambda *arguments: windows(*arguments)[1:2])  # margins on both sides
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.empty(x.shape, dtype=x.dtype))
    latents = torch.empty(48, frames // 4 + 1, 45, 80, dtype=torch.bfloat16, device="meta")
    with PeakBytes(full_size.parameters()) as memory:
        wan_tiles.decode_in_tiles(full_size, latents)
    estimate = tiled_decode_bytes(full_size.config, 720, 1280, frames, 2)
    assert memory.peak < estimate < 1.25 * memory.peak


@pytest.mark.parametrize("frames", [1, 13])
def test_the_estimate_for_encoding_covers_the_peak(full_size, fused_norm, frames):
    with PeakBytes(full_size.parameters()) as memory:
        encode_video(full_size, torch.empty(1, 3, frames, 480, 832))
    estimate = encode_bytes(full_size.config, 480, 832, frames, 2)
    assert memory.peak < estimate < 1.25 * memory.peak
