import pytest

from omni_pipelines import ArgumentError
from omni_pipelines.dialects.common import control_arguments


def test_a_preset_applies_only_to_a_derived_control():
    hints = {
        "edge": {"control_path": "e.mp4", "preset_edge_threshold": "low"},
        "blur": {"preset_blur_strength": "high"},
    }
    assert control_arguments(hints) == {"controls": {"edge": "e.mp4", "blur": None}, "blur_strength": "high"}


def test_presets_that_disagree_are_refused():
    with pytest.raises(ArgumentError, match="preset_blur_strength"):
        control_arguments({"edge": {"preset_blur_strength": "low"}, "blur": {"preset_blur_strength": "high"}})


def test_a_control_without_a_weight_counts_once():
    assert control_arguments({"edge": {"control_weight": 3}, "blur": {}})["control_weights"] == {"edge": 3, "blur": 1}
    assert "control_weights" not in control_arguments({"edge": {"control_weight": 1}})
