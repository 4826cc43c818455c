"""Qwen3-Next and Qwen3.5 against transformers."""

import pytest
import torch

from tests.helpers.hybrids import Sequences, load_model
from tests.helpers.llms import HYBRIDS, SEEING_HYBRIDS, random_ids, stock_llm, write_llm


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_llm(tmp_path_factory.mktemp(family), family) for family in HYBRIDS | SEEING_HYBRIDS}


def stock_logits(folder, ids):
    with torch.no_grad():
        return stock_llm(folder)(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("family", HYBRIDS | SEEING_HYBRIDS)
def test_logits_equal_transformers_however_the_tokens_are_batched(folders, family):
    texts = random_ids(140, 9, 3)
    sequences, logits = Sequences(load_model(folders[family]), 3), [[], [], []]
    for counts in {0: 70, 1: 2}, {2: 1, 1: 5, 0: 1}, {1: 1, 0: 1, 2: 1}, {0: 68, 2: 1}, {1: 1}:
        new_ids = {at: texts[at][sequences.lengths[at] :][:count] for at, count in counts.items()}
        for at, own in sequences.extend(new_ids).items():
            logits[at].append(own)
    for ids, parts in zip(texts, logits, strict=True):
        torch.testing.assert_close(torch.cat(parts), stock_logits(folders[family], ids), atol=1e-4, rtol=1e-4)
