"""How to train. The defaults are NVIDIA's recipe, and the names are those of diffusers' scripts where they have one."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from omni_pipelines.spec.arguments import Arguments, Count, Index, Real
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.values import Seed, Texts

Positive = Annotated[Real, Field(gt=0, lt=1e30)]
Share = Annotated[Real, Field(ge=0, lt=1)]
Schedule = Literal["cosine", "linear", "constant", "constant_with_warmup"]


def _with_commas(names: Any) -> Any:
    return ",".join(map(str, names)) if isinstance(names, list | tuple) else names


def _about(text: str, default: Any = None) -> Any:
    return Field(default, description=text)


class TrainingSettings(Arguments):
    instance_prompt: str | None = _about("One caption for every file.")
    caption_column: str | None = _about("In a metadata file. If left out: prompt, text or caption.")
    resolution: Annotated[Count, Field(le=4096)] | None = _about(
        "A tier such as 480, or the side of a square of the same area. 480 for images and 256 for videos if left out."
    )
    max_frames: Count = _about("If it is given, a longer video is cut to it. Otherwise that is an error.", 189)
    caption_dropout: Share = _about("The share of samples that get no caption.", 0.1)
    flow_shift: Positive | None = _about("Of the noise levels. 3, 5 or 10 by the size if left out.")

    rank: Annotated[Count, Field(le=1024)] = 16
    lora_alpha: Positive | None = _about("Twice the rank if left out.")
    lora_layers: Annotated[str, BeforeValidator(_with_commas)] = _about(
        "Layers of the generation tower, with commas.", "add_q_proj,add_k_proj,add_v_proj,to_add_out"
    )

    seed: Seed = 42
    max_train_steps: Count = 500
    num_train_epochs: Count | None = _about("In place of the steps.")
    train_batch_size: Annotated[Count, Field(le=1024)] = _about("Samples in a forward pass, in each process.", 4)
    gradient_accumulation_steps: Count = 2
    learning_rate: Positive = 5e-4
    lr_scheduler: Schedule = _about("A cosine or a line would reach 0 after twice the steps.", "cosine")
    lr_warmup_steps: Index = 50
    adam_beta1: Share = 0.9
    adam_beta2: Share = 0.95
    adam_epsilon: Positive = 1e-6
    adam_weight_decay: Share = 0.0
    max_grad_norm: Positive = 0.1

    mixed_precision: Literal["no", "bf16"] | None = _about(
        "float32 or bfloat16 for the frozen weights; the checkpoint's own if left out. The adapter is float32."
    )
    gradient_checkpointing: bool = True
    low_memory: bool = _about("Leave the text tower in its files.", True)
    text_cache_bytes: Index = _about("For the captions' K/V. What does not fit is computed again.", 2 * 2**30)

    checkpointing_steps: Count = 100
    checkpoints_total_limit: Count | None = _about("Keep only so many of the latest.")
    validation_prompt: Texts | None = _about("The first caption if left out.")
    num_validation_images: Annotated[Index, Field(le=64)] = _about("For each prompt. 0 draws none.", 4)
    validation_steps: Count | None = _about("At every checkpoint if left out.")
    report_to: str | None = _about("One of accelerate's trackers, such as tensorboard or wandb.")

    def that_shape_the_weights(self) -> dict[str, Any]:
        """A run can be resumed only with equal ones. Its length, and how a step's samples are split, may change."""
        return self.model_dump(exclude=_FREE_TO_CHANGE)


_FREE_TO_CHANGE = {
    *("instance_prompt", "caption_column"),  # The captions themselves are compared.
    *("max_train_steps", "num_train_epochs", "train_batch_size", "gradient_accumulation_steps"),
    *("gradient_checkpointing", "low_memory", "text_cache_bytes", "checkpointing_steps", "checkpoints_total_limit"),
    *("validation_prompt", "num_validation_images", "validation_steps", "report_to"),
}


def settings_for(checkpoint: Checkpoint, arguments: Mapping[str, Any]) -> TrainingSettings:
    """The arguments over the checkpoint's own settings. As in diffusers, steps that are given win over epochs."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if "max_train_steps" in given:
        given.pop("num_train_epochs", None)
    return TrainingSettings.check((checkpoint.defaults.training or {}) | given)
