"""The short convolution along the tokens that comes before the delta rule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import stateful_op
from omni_kernels.state_rows import AnyStateRows, StateRows, made_up_states, read_states, write_states, zero_padding


@stateful_op(sample=made_up_states(1))
def causal_conv(x: Tensor, weight: Tensor, states: Tensor, rows: AnyStateRows) -> Tensor:
    """SiLU of a depthwise convolution, in float32. x: [tokens, channels]; weight: [channels, taps], the oldest first.

    `states` is [slots, taps - 1, channels]: each row's last inputs, which are updated in place.
    """
    if not isinstance(rows, StateRows) or rows.longest == 1:
        inputs = torch.cat([read_states(states, rows.table), x[:, None]], 1)
        write_states(states, rows.table, inputs[:, 1:])
        return zero_padding(_convolve(inputs, weight)[:, 0], rows.table)

    outputs = []
    for own, row in zip(x.split(rows.lengths), rows.rows, strict=True):
        state = states[row.slot]
        inputs = torch.cat([torch.zeros_like(state) if row.is_new else state, own])
        state.copy_(inputs[row.length :])
        outputs.append(_convolve(inputs, weight))
    return torch.cat(outputs)


def _convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """From [..., taps - 1 + tokens, channels] to [..., tokens, channels]."""
    taps = weight.float().T.contiguous()
    tokens = inputs.shape[-2] - len(taps) + 1
    total = inputs.narrow(-2, 0, tokens) * taps[0]
    for tap in range(1, len(taps)):
        total = total.addcmul(inputs.narrow(-2, tap, tokens), taps[tap])
    return F.silu(total).to(inputs.dtype)
