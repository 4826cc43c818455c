"""A caller's training settings over a checkpoint's own."""

from omni_pipelines.apps.training.settings import settings_for
from omni_pipelines.spec.checkpoint import Checkpoint, CheckpointDefaults


def test_given_steps_win_over_a_checkpoints_epochs():
    checkpoint = Checkpoint(defaults=CheckpointDefaults(training={"num_train_epochs": 3}))
    assert settings_for(checkpoint, {"max_train_steps": None}).num_train_epochs == 3
    settings = settings_for(checkpoint, {"max_train_steps": 7})
    assert (settings.max_train_steps, settings.num_train_epochs) == (7, None)
