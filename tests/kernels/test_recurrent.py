"""The torch versions of the ops that update a state, and how their twins are checked."""

import pytest
import torch

from omni_kernels.dispatch import StatefulOp
from tests.helpers.recurrent_cases import NAIVE, assert_matches_naive

pytestmark = pytest.mark.parametrize("op", NAIVE, ids=lambda op: op.name)


def with_twin(op, twin):
    copy = StatefulOp(op.torch_version, triton=False, sample=op.sample)
    copy.uses_native, copy.native_version = True, twin
    return copy


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_torch_version_matches_the_naive_one(op, dtype):
    assert_matches_naive(op.torch_version, op, dtype, "cpu")


def test_checking_a_twin_does_not_advance_the_states(op):
    checked = with_twin(op, op.torch_version)
    assert_matches_naive(checked, op, torch.float32, "cpu")
    assert len(checked.checked) == 3  # decoding, prefill and padded rows


def test_a_twin_whose_output_is_right_but_whose_state_is_not_is_given_up(op):
    def forgetful(*arguments):
        *inputs, states, rows = arguments
        return op.torch_version(*inputs, states.clone(), rows)

    checked = with_twin(op, forgetful)
    with pytest.warns(UserWarning, match="failed its check"):
        assert_matches_naive(checked, op, torch.float32, "cpu")
    assert not checked.uses_native
