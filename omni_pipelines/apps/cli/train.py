"""`omni train`: trains a LoRA. It has a flag for each training setting."""

import os
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.docstrings import field_docstring
from omni_pipelines.apps.cli.flags import default_note, plain_type
from omni_pipelines.apps.cli.placement import pick_device
from omni_pipelines.apps.training.settings import TrainingSettings


def _flag_field(name: str, declared: Any) -> tuple[str, Any, Any]:
    """Each is None unless it is given, since a checkpoint may have defaults of its own. The settings check it."""
    description = declared.description or field_docstring(TrainingSettings, name)
    options = tyro.conf.arg(help=f"{description} {default_note(declared.default)}".strip())
    kind: Any = plain_type(declared.annotation) | None
    return name, Annotated[kind, options], field(default=None)


_Flags: Any = make_dataclass(
    "_Flags", [_flag_field(*pair) for pair in TrainingSettings.model_fields.items()], kw_only=True
)


@dataclass(kw_only=True)
class Train(_Flags):
    """Train a LoRA on images and videos with captions.

    Run the same command again to resume from the latest checkpoint. The defaults are NVIDIA's recipe, but a model may
    have its own, as mini does.
    """

    GROUPS = {
        "Data and output": "data output instance_prompt caption_column resolution max_frames caption_dropout",
        "Model and adapter": "model revision device rank lora_alpha lora_layers",
        "Training": "max_train_steps num_train_epochs train_batch_size gradient_accumulation_steps flow_shift seed",
        "Optimizer": "learning_rate lr_scheduler lr_warmup_steps adam_beta1 adam_beta2 adam_epsilon adam_weight_decay "
        "max_grad_norm",
        "Memory": "mixed_precision gradient_checkpointing low_memory text_cache_bytes",
        "Checkpoints and validation": "checkpointing_steps checkpoints_total_limit validation_prompt "
        "num_validation_images validation_steps report_to",
    }
    EXAMPLES = (
        "omni train photos -o my-style -m nvidia/Cosmos3-Nano",
        'omni train photos -o my-dog --instance-prompt "a photo of my dog" --rank 8',
    )

    data: tyro.conf.Positional[Path]
    """A folder with a caption beside each file or with a metadata file, that file itself, or cosmos-framework's
    JSONL."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o", "--output-dir"])]
    """The folder for the adapter, the checkpoints, the validation images and loss.png."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m", "--pretrained-model-name-or-path"])] = "mini"
    """The model to adapt, as a Hub id or a folder."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    device: str | None = None
    """The device to train on, such as cpu, cuda or cuda:1. Default: a GPU if there is one."""

    def run(self) -> int:
        settings = {name: getattr(self, name) for name in TrainingSettings.model_fields}
        device = self.device and pick_device(self.device)
        result = omni_pipelines.train_lora(
            self.model, self.data, self.output, device=device, revision=self.revision, **settings
        )
        if os.environ.get("RANK", "0") == "0":
            print(f"Wrote {result.path.resolve()} after {len(result.losses)} steps. Use it with --lora {self.output}")
        return 0
