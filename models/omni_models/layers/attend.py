"""Which keys a layer's queries see. Earlier K/V is either one contiguous prefix for each row, or pages of a pool."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.layers.tensors import join


class Attend(Protocol):
    """The attention of one layer in one forward pass. It carries the request's state, which the layer lacks."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None, /) -> Tensor:
        """q, k and v are [tokens, heads, head_dim]. The result has q's shape, and is FP8 if a scale is given."""


class PrefixAttention(NamedTuple):
    """Each row sees its own tokens and a stored prefix, which is only read. Both of Cosmos3's towers use this."""

    prefix_k: Tensor | None
    prefix_v: Tensor | None
    rows: kernels.AttentionRows
    causal: bool = False
    backend: str | None = None  # One of diffusers' backends, in place of our kernel. It is never causal.

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None) -> Tensor:
        if self.backend is None:
            return kernels.attention(q, k, v, self.prefix_k, self.prefix_v, self.rows, self.causal, fp8_scale)
        return quantized(self._through_diffusers(q, k, v), fp8_scale)

    def _through_diffusers(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from diffusers.models.attention_dispatch import dispatch_attention_fn  # Language models never load diffusers.

        assert self.prefix_k is not None and self.prefix_v is not None
        outputs = []
        for start, length, prefix_start, prefix_length in self.rows.spans:
            own, prefix = slice(start, start + length), slice(prefix_start, prefix_start + prefix_length)
            keys = torch.cat([self.prefix_k[prefix], k[own]])
            values = torch.cat([self.prefix_v[prefix], v[own]])
            # Not every backend knows grouped heads, so the heads that share K/V become extra queries.
            grouped = q[own].unflatten(1, (k.shape[1], -1)).transpose(1, 2)  # [tokens, group, kv_heads, head_dim]
            mixed = dispatch_attention_fn(grouped.flatten(0, 1)[None], keys[None], values[None], backend=self.backend)
            outputs.append(mixed[0].unflatten(0, (length, -1)).transpose(1, 2).flatten(1, 2))
        return join(outputs)


class PagedAttention(NamedTuple):
    """Stores the new K/V in its pages, and then attends to the pages alone. The text engine and worlds use this."""

    pages: Tensor  # [2, pages, page_size, kv_heads, head_dim]
    rows: kernels.PagedRows | kernels.FixedRows
    own_pages: Tensor  # [tokens]: the page in which each token stores its K/V
    own_offsets: Tensor  # [tokens]: the place in that page
    sources: Tensor | None = None  # In a padded batch, the token whose K/V each one stores. Padding repeats the first.

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None) -> Tensor:
        self.store((k, v))
        return quantized(kernels.paged_attention(q, self.pages[0], self.pages[1], self.rows), fp8_scale)

    def store(self, kv: tuple[Tensor, ...]) -> None:
        new_kv = torch.stack(kv)
        if self.sources is not None:
            new_kv = new_kv[:, self.sources]
        self.pages[:, self.own_pages, self.own_offsets] = new_kv


def quantized(mixed: Tensor, fp8_scale: Tensor | None) -> Tensor:
    """Converts attention's result to FP8 if asked, for the routes whose last op cannot do that itself."""
    if fp8_scale is None:
        return mixed
    return kernels.to_fp8(mixed.flatten(1), fp8_scale).view(mixed.shape)
