"""A CUDA graph is checked when it is captured."""

import pytest
import torch

from omni_models.runtime.graphs import CudaGraphCache
from tests.helpers.graphs import record_graphs_on_the_cpu


def test_a_wrong_graph_is_noticed_at_once(monkeypatch):
    record_graphs_on_the_cpu(monkeypatch)
    replays, factors = CudaGraphCache(graphs=True), iter([2, 3, 2])
    with pytest.warns(UserWarning, match="failed its check"):
        results = [replays.run(0, lambda x: x * next(factors), [torch.ones(1)], torch.device("cpu")) for _ in "ab"]
    assert results == [2, 2]
