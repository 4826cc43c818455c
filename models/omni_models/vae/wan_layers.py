"""A Wan VAE's layers on images and videos, with less arithmetic than the stock modules need.

Tensors are channels last: [batch, frames, height, width, channels]. A causal convolution skips the taps that would
meet the zeros before a video, so an image needs only 2-D convolutions. Upsampling is computed by phases.
The code reads the stock modules' weights and keeps nothing on them, so threads can share the VAE.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.layers.tensors import join

_CHANNELS_PER_PART = 256  # A CPU folds an upsampler's weight in parts, which stay in its cache.


class WanPass:
    """One batch of videos through the encoder or the decoder, in consecutive chunks of frames."""

    def __init__(self, vae: AutoencoderKLWan) -> None:
        self.vae, self.patch_size = vae, vae.config.patch_size or 1
        self._history: dict[nn.Module, Tensor] = {}  # the last input frames of each convolution over time
        self._laid_out: dict[nn.Module, Tensor] = {}  # on a GPU, each convolution's weight as it is used
        self._is_first_chunk = True
        self._is_last_chunk = False

    def fork(self) -> "WanPass":
        """A pass that goes on from here. The history's tensors are never written to, so the two share them."""
        other = WanPass(self.vae)
        other._history = dict(self._history)
        other._is_first_chunk = self._is_first_chunk
        return other

    def decode(self, latents: Tensor, *, last: bool) -> Tensor:
        """Raw latents [batch, channels, frames, h, w] to pixels [batch, 3, frames, height, width], not clamped."""
        decoder = self.vae.decoder
        layers = [self.vae.post_quant_conv, decoder.conv_in, decoder.mid_block, *decoder.up_blocks]
        layers += [decoder.norm_out, decoder.nonlinearity, decoder.conv_out]
        return wan.unpatchify(self._run_channels_first(layers, latents, last), self.patch_size)

    def encode(self, pixels: Tensor, *, last: bool) -> Tensor:
        """Pixels [batch, 3, frames, height, width] in -1..1 to the posterior's mean.

        The first chunk has one frame more than a whole number of steps in time.
        """
        encoder = self.vae.encoder
        layers = [encoder.conv_in, *encoder.down_blocks, encoder.mid_block]
        layers += [encoder.norm_out, encoder.nonlinearity, encoder.conv_out, self.vae.quant_conv]
        moments = self._run_channels_first(layers, wan.patchify(pixels, self.patch_size), last)
        return moments[:, : self.vae.config.z_dim]

    def run(self, layers: list[nn.Module], chunk: Tensor, *, last: bool) -> Tensor:
        """The next chunk through these layers, channels last."""
        self._is_last_chunk = last
        out = self._chain(layers, chunk)
        self._is_first_chunk = False
        return out

    def _run_channels_first(self, layers: list[nn.Module], chunk: Tensor, last: bool) -> Tensor:
        return self.run(layers, chunk.movedim(1, -1).contiguous(), last=last).movedim(-1, 1)

    def _chain(self, layers: Iterable[nn.Module | None], x: Tensor) -> Tensor:
        for layer in layers:
            if layer is not None:
                x = self._apply(layer, x)
        return x

    def _apply(self, layer: nn.Module, x: Tensor) -> Tensor:
        match layer:
            case wan.WanCausalConv3d():
                return self._convolve_causally(layer, x)
            case wan.WanRMS_norm():
                return _normalize(x, layer.gamma.flatten().to(x.dtype))
            case nn.SiLU():  # It always follows a norm, whose result nothing else holds.
                return F.silu(x, inplace=True)
            case wan.WanResidualBlock():
                act = layer.nonlinearity
                branch = self._chain([layer.norm1, act, layer.conv1, layer.norm2, act, layer.conv2], x)
                return branch.add_(self._apply(layer.conv_shortcut, x))
            case wan.WanMidBlock():
                first, second = layer.resnets
                return self._chain([first, *layer.attentions, second], x)
            case wan.WanResample() if layer.mode.startswith("up"):
                if layer.mode == "upsample3d":
                    x = self._double_frames(layer.time_conv, x)
                return self._upsample(layer.resample[1], x)
            case wan.WanResample():
                x = _per_frame(layer.resample, x)
                return self._halve_frames(layer.time_conv, x) if layer.mode == "downsample3d" else x
            case wan.WanResidualDownBlock():
                return self._chain([*layer.resnets, layer.downsampler], x) + self._apply(layer.avg_shortcut, x)
            case wan.WanResidualUpBlock():
                branch = self._chain([*layer.resnets, layer.upsampler], x)
                if layer.avg_shortcut is None:
                    return branch
                # The video's first frame is not doubled in time, and takes the shortcut's last slot.
                return branch.add_(_duplicate_up(layer.avg_shortcut, x)[:, -branch.shape[1] :])
            case wan.WanUpBlock():
                return self._chain([*layer.resnets, *(layer.upsamplers or ())], x)
            case _:
                return layer(x.movedim(-1, 1)).movedim(1, -1).contiguous()

    def _with_history(self, conv: nn.Module, x: Tensor, frames: int) -> Tensor:
        """x behind the up to `frames` frames that this convolution saw last."""
        earlier = self._history.pop(conv, None)
        window = x if earlier is None else torch.cat([earlier, x], 1)
        if frames and not self._is_last_chunk:
            self._history[conv] = window[:, -frames:].clone()
        return window

    def _convolve_causally(self, conv: wan.WanCausalConv3d, x: Tensor) -> Tensor:
        taps = conv.weight.shape[2]
        window = self._with_history(conv, x, taps - 1)
        earlier = window.shape[1] - x.shape[1]
        # The video's first frames have fewer frames before them than the kernel has taps.
        windows = [window[:, :seen] for seen in range(earlier + 1, min(taps, window.shape[1] + 1))]
        if window.shape[1] >= taps:
            windows.append(window)
        return join([self._convolve_frames(conv, frames) for frames in windows], 1)

    def _double_frames(self, conv: wan.WanCausalConv3d, x: Tensor) -> Tensor:
        """The video's first frame stays single, and the convolution never sees it."""
        parts = []
        if self._is_first_chunk:
            parts, x = [x[:, :1]], x[:, 1:]
        if x.shape[1]:
            pairs = self._convolve_causally(conv, x).unflatten(-1, (2, -1))
            parts.append(pairs.movedim(-2, 2).flatten(1, 2))
        return join(parts, 1)

    def _halve_frames(self, conv: wan.WanCausalConv3d, x: Tensor) -> Tensor:
        """The video's first frame passes unchanged. Each later pair is convolved with the frame before it."""
        parts = [x[:, :1]] if self._is_first_chunk else []
        window = self._with_history(conv, x, 1)
        if window.shape[1] > 1:
            parts.append(self._convolve_frames(conv, window, time_stride=2))
        return join(parts, 1)

    def _convolve_frames(self, conv: wan.WanCausalConv3d, x: Tensor, time_stride: int = 1) -> Tensor:
        """Padded in space but not in time. With fewer frames than taps, the kernel's last taps are used."""
        if x.is_cpu and time_stride == 1:
            return kernels.convolution(x, conv.weight, conv.bias, conv.weight.shape[-1] // 2)
        frames = x.shape[1]
        if frames < conv.weight.shape[2]:
            return _convolve(x, _channels_last(conv.weight[:, :, -frames:]), conv.bias, time_stride)
        return _convolve(x, self._weight_of(conv, _channels_last), conv.bias, time_stride)

    def _upsample(self, conv: Any, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return _per_frame(_upsample, x, self._weight_of(conv, _as_phases), conv.bias)
        parts = zip(conv.weight.split(_CHANNELS_PER_PART), conv.bias.split(_CHANNELS_PER_PART), strict=True)
        return join([_upsample_on_cpu(x, *part) for part in parts], -1)

    def _weight_of(self, conv: nn.Conv2d | nn.Conv3d, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
        """The weight is laid out once, and kept for the video's later chunks."""
        weight = self._laid_out.pop(conv, None)
        if weight is None:
            weight = lay_out(conv.weight)
        if not self._is_last_chunk:
            self._laid_out[conv] = weight
        return weight


@apply_forward_hook
def decode_frame(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Raw latents [batch, channels, h, w] to pixels [batch, 3, height, width], near -1..1 but not clamped."""
    return WanPass(vae).decode(latents[:, :, None], last=True)[:, :, 0]


@apply_forward_hook
def encode_frame(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """Pixels [batch, 3, height, width] in -1..1 to the posterior's mean [batch, channels, h, w]."""
    return WanPass(vae).encode(pixels[:, :, None], last=True)[:, :, 0]


def _normalize(x: Tensor, gain: Tensor) -> Tensor:
    eps = 1e-24 / len(gain)
    if x.is_cpu:  # There torch's own is not fused, and writes three tensors of this size.
        return kernels.rms_norm(x.flatten(0, -2), gain, eps).view(x.shape)
    return F.rms_norm(x, gain.shape, gain, eps)


def _per_frame(function: Callable[..., Tensor], x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Applies a function of [images, channels, height, width] to every frame."""
    out = function(x.flatten(0, 1).movedim(-1, 1), *arguments, **options)
    return out.movedim(1, -1).unflatten(0, x.shape[:2]).contiguous()


def _channels_last(weight: Tensor) -> Tensor:
    """A weight with one tap in time becomes that of a 2-D convolution."""
    if weight.shape[2] == 1:
        return weight[:, :, 0].contiguous(memory_format=torch.channels_last)
    return weight.contiguous(memory_format=torch.channels_last_3d)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, time_stride: int = 1) -> Tensor:
    """Padded in space but not in time. The weight is from `_channels_last`."""
    padding = weight.shape[-1] // 2
    if weight.ndim == 4:
        return _per_frame(F.conv2d, x, weight, bias, padding=padding)
    out = F.conv3d(x.movedim(-1, 1), weight, bias, (time_stride, 1, 1), (0, padding, padding))
    return out.movedim(1, -1).contiguous()


def _as_phases(weight: Tensor) -> Tensor:
    """A 3×3 weight over doubled pixels, as four 2×2 ones over the original pixels: [outputs * 4, inputs, 2, 2]."""
    taps = torch.tensor([[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])  # [phase, pixel, the taps that meet it]
    sums = torch.einsum("pia,qjb->pqijab", taps, taps).reshape(16, 9)
    sums = send(sums.to(weight.dtype), weight.device)
    return (sums @ weight.flatten(2).mT).view(-1, 2, 2, weight.shape[1]).movedim(-1, 1)  # channels last


def _upsample(x: Tensor, phases: Tensor, bias: Tensor) -> Tensor:
    """Doubles each pixel and applies a 3×3 convolution, in 4/9 of the FLOPs: each of four phases sees 2×2 pixels."""
    doubled = F.pixel_shuffle(F.conv2d(x, phases, bias.repeat_interleave(4), padding=1), 2)
    return doubled[..., 1:-1, 1:-1]


def _upsample_on_cpu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`_upsample` for frames that are channels last. The phases come before the channels, so whole pixels are moved."""
    phases = _as_phases(weight).unflatten(0, (-1, 4)).transpose(0, 1).contiguous()  # [4, outputs, inputs, 2, 2]
    out = kernels.convolution(x, phases.flatten(0, 1)[:, :, None], bias.repeat(4), 1)
    batch, frames, height, width, _ = out.shape
    doubled = out.unflatten(-1, (2, 2, -1)).transpose(3, 4).reshape(batch, frames, 2 * height, 2 * width, -1)
    return doubled[:, :, 1:-1, 1:-1].contiguous()


def _duplicate_up(shortcut: wan.DupUp3D, x: Tensor) -> Tensor:
    """The shortcut repeats channels and spreads them over time and space."""
    batch, frames, height, width, _ = x.shape
    time, side = shortcut.factor_t, shortcut.factor_s
    slots = torch.arange(shortcut.out_channels * shortcut.factor, device=x.device)
    sources = slots.view(shortcut.out_channels, -1).T.flatten() // shortcut.repeats
    spread = x.gather(-1, sources.expand(*x.shape[:-1], -1)).unflatten(-1, (time, side, side, -1))
    return spread.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(batch, frames * time, height * side, width * side, -1)
