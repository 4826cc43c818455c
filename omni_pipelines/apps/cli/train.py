"""`omni train`: trains a LoRA. It has a flag for each training setting."""

import os
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import pick_device
from omni_pipelines.apps.cli.setting_flags import naming_flags
from omni_pipelines.apps.training.settings import TrainingSettings


def _plain(kind: Any) -> Any:
    """The type without its checks and without None. The settings do the checking."""
    if get_origin(kind) in (Annotated, Union, UnionType):
        return _plain(get_args(kind)[0])
    return kind


def _flag_field(name: str, declared: Any) -> tuple[str, Any, Any]:
    """Each is None unless it is given, since a checkpoint may have defaults of its own."""
    usual = "" if declared.default is None else f"Usually {declared.default}."
    about = tyro.conf.arg(help=f"{declared.description or ''} {usual}".strip(), help_behavior_hint="")
    kind: Any = _plain(declared.annotation) | None
    return name, Annotated[kind, about], field(default=None)


_Flags: Any = make_dataclass(
    "_Flags", [_flag_field(*pair) for pair in TrainingSettings.model_fields.items()], kw_only=True
)


@dataclass(kw_only=True)
class Train(_Flags):
    """Train a LoRA on images and videos. Run it again to go on from the latest checkpoint."""

    data: tyro.conf.Positional[Path]
    """A folder with a caption beside each file or with a metadata file, that file, or cosmos-framework's JSONL."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o", "--output-dir"])]
    """The folder for the adapter, checkpoints, validation images and loss.png."""
    model: Annotated[str, tyro.conf.arg(aliases=["-m", "--pretrained-model-name-or-path"])] = "mini"
    revision: str | None = None
    device: str | None = None
    """Such as cpu, cuda or cuda:1. A GPU if there is one."""

    def run(self) -> int:
        settings = {name: getattr(self, name) for name in TrainingSettings.model_fields}
        device = self.device and pick_device(self.device)
        with naming_flags({name: name for name in settings}):
            result = omni_pipelines.train_lora(
                self.model, self.data, self.output, device=device, revision=self.revision, **settings
            )
        if os.environ.get("RANK", "0") == "0":
            print(f"Wrote {result.path.resolve()} after {len(result.losses)} steps. Use it with --lora {self.output}")
        return 0
