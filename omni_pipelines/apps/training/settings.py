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
    instance_prompt: str | None = _about("One caption for every file, in place of their own.")
    caption_column: str | None = _about("The metadata file's column with the captions, if not prompt, text or caption.")
    resolution: Annotated[Count, Field(le=4096)] | None = _about(
        "The size to train at: a tier such as 480, or the side of a square of the same area. "
        "The default is 480 for images and 256 for videos."
    )
    max_frames: Count = _about(
        "A longer video is cut to this many frames if you set it, and is otherwise an error. "
        "Frames past the last 4k+1 are left out.",
        189,
    )
    caption_dropout: Share = _about("The share of samples that are trained without their caption.", 0.1)
    flow_shift: Positive | None = _about("The shift of the noise levels. The default is 3, 5 or 10, by the size.")

    rank: Annotated[Count, Field(le=1024)] = _about("The rank of the LoRA.", 16)
    lora_alpha: Positive | None = _about("The LoRA is scaled by alpha over its rank. The default is twice the rank.")
    lora_layers: Annotated[str, BeforeValidator(_with_commas)] = _about(
        "The layers to adapt, separated by commas. Those of the text model, such as to_q, are refused.",
        "add_q_proj,add_k_proj,add_v_proj,to_add_out",
    )

    seed: Seed = _about("Decides the initial weights, the order of the examples and their noise.", 42)
    max_train_steps: Count = _about("The number of optimizer steps.", 500)
    num_train_epochs: Count | None = _about("The number of passes over the data, in place of a number of steps.")
    train_batch_size: Annotated[Count, Field(le=1024)] = _about("The samples in each process's forward pass.", 4)
    gradient_accumulation_steps: Count = _about("The forward passes in each optimizer step.", 2)
    learning_rate: Positive = _about("The learning rate after the warm-up.", 5e-4)
    lr_scheduler: Schedule = _about(
        "The learning rate's schedule. Cosine and linear would reach 0 after twice the steps.", "cosine"
    )
    lr_warmup_steps: Index = _about("The steps over which the learning rate rises from 0, unless it is constant.", 50)
    adam_beta1: Share = _about("AdamW's decay rate for the mean of the gradients.", 0.9)
    adam_beta2: Share = _about("AdamW's decay rate for the mean of their squares.", 0.95)
    adam_epsilon: Positive = _about("AdamW's epsilon.", 1e-6)
    adam_weight_decay: Share = _about("AdamW's weight decay.", 0.0)
    max_grad_norm: Positive = _about("Gradients are clipped to this norm.", 0.1)

    mixed_precision: Literal["no", "bf16"] | None = _about(
        "Keep the frozen weights in float32 (no) or bfloat16, not the checkpoint's dtype. The adapter is float32."
    )
    gradient_checkpointing: bool = _about("Recompute activations to save memory. The result is the same.", True)
    low_memory: bool = _about("Leave the text model in its files to save memory. The result is the same.", True)
    text_cache_bytes: Index = _about(
        "The memory for the captions' K/V, within half of what is free. The default holds nine long captions on Nano, "
        "and the others are computed again each time.",
        2 * 2**30,
    )

    checkpointing_steps: Count = _about("The steps between checkpoints.", 100)
    checkpoints_total_limit: Count | None = _about("Keep only this many of the latest checkpoints.")
    validation_prompt: Texts | None = _about("The prompt for validation images. The default is the first caption.")
    num_validation_images: Annotated[Index, Field(le=64)] = _about(
        "The validation images for each prompt, from the seeds 0, 1 and so on. 0 turns validation off.", 4
    )
    validation_steps: Count | None = _about("The steps between validations. The default is at every checkpoint.")
    report_to: str | None = _about("One of accelerate's trackers for the loss and learning rate, such as tensorboard.")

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
        given["num_train_epochs"] = None
    return TrainingSettings.check((checkpoint.defaults.training or {}) | given)
