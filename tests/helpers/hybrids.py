"""Runs a hybrid model without the text engine, on pools that start as NaN."""

import torch

import omni_kernels as kernels
from omni_models.layers.attend import PagedAttention
from omni_models.layers.delta_net import RecurrentState
from omni_pipelines.text.folder import build_empty

PAGE = 256  # Each sequence has one page and one slot.


def load_model(folder, dtype=torch.float32, quantize=None):
    return build_empty(folder).load_weights(folder, dtype, quantize)


class Sequences:
    def __init__(self, model, count):
        self.model = model
        self.lengths = [0] * count
        config = model.decoder_config()

        def pool(*shape, dtype=model.dtype):
            return torch.full(shape, torch.nan, dtype=dtype, device=model.device)

        def pools_of(index):
            if index in config.attention_layers:
                return [pool(2, count, PAGE, config.num_kv_heads, config.head_dim)]
            sizes = config.delta_net
            return [pool(count, *sizes.conv_shape), pool(count, *sizes.matrices_shape, dtype=torch.float32)]

        self.pools = [pools_of(index) for index in range(config.num_layers)]

    @torch.inference_mode()
    def extend(self, ids_by_sequence):
        """One forward pass. Returns the logits of each sequence's new tokens."""
        device = self.model.device
        paged, recurrent, positions = [], [], []
        for at, ids in ids_by_sequence.items():
            first, self.lengths[at] = self.lengths[at], self.lengths[at] + len(ids)
            paged.append(kernels.PagedRow(first, len(ids), self.lengths[at], [at]))
            recurrent.append(kernels.StateRow(len(ids), at, is_new=first == 0))
            positions += range(first, self.lengths[at])
        pages, rows = kernels.PagedRows(paged, PAGE, device), kernels.StateRows(recurrent, device)
        places = pages.slots // PAGE, pages.slots % PAGE
        attends = [
            PagedAttention(*pools, pages, *places) if len(pools) == 1 else RecurrentState(*pools, rows)
            for pools in self.pools
        ]
        packed = torch.tensor([[token for ids in ids_by_sequence.values() for token in ids], positions], device=device)
        logits = self.model.logits(self.model(*packed, attends))
        return dict(zip(ids_by_sequence, logits.split(rows.lengths), strict=True))
