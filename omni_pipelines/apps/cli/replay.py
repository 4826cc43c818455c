"""`omni generate --from`: sets a call up as a saved file's record says, and names what cannot be repeated."""

import warnings
from pathlib import Path
from typing import Any, get_args

import omni_pipelines
from omni_pipelines.media.files import quick_digest
from omni_pipelines.spec.files import input_paths
from omni_pipelines.spec.modes import request_class
from omni_pipelines.spec.quantization import Quantize

_FLAG_CHOICES = {"quantize": get_args(Quantize), "dtype": ("float32", "bfloat16", "float16")}


class Replay:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.record = omni_pipelines.read_metadata(source)
        self.mode: str = self.record["pipeline"]
        self.settings: dict[str, Any] = dict(self.record["settings"])
        # The file is untrusted, so it may set only what we save ourselves: the settings that determine the picture.
        allowed = {name for name, setting in request_class(self.mode).settings().items() if setting.saved}
        if foreign := self.settings.keys() - allowed:
            raise ValueError(f"{source} has the setting {min(foreign)!r}, which this version does not save.")
        for name, choices in _FLAG_CHOICES.items():
            if self.record.get(name) not in (None, *choices):
                raise ValueError(f"The settings in {source} are damaged: see their {name}.")
        self._chosen_adapters = self.settings.pop("lora", None)  # The record's `adapters` has them, with their files.

    def loading_flags(self, *, same_model: bool) -> dict[str, Any]:
        names = ["attention_backend", "quantize", "dtype", *(["revision"] if same_model else [])]
        return {name: self.record[name] for name in names if self.record.get(name)}

    def warn_of_differences(self, typed: dict[str, Any]) -> None:
        for cause in self.record.get("not_recorded") or ():
            self._cannot_repeat(f"`{cause}` in Python")
        kept_inputs = input_paths({name: value for name, value in self.settings.items() if name not in typed})
        for name, path in kept_inputs.items():
            digest = (self.record.get("input_digests") or {}).get(name)
            if digest and Path(path).expanduser().is_file() and quick_digest(path) != digest:
                self._cannot_repeat(f"an earlier version of {path}")
        has_several_controls = isinstance(self.settings.get("controls"), dict) and len(self.settings["controls"]) > 1
        if has_several_controls and self.settings.get("recipe") == "nvidia" and "control_weights" not in self.settings:
            self._cannot_repeat("joint attention over its controls, which the recipe nvidia no longer uses")

    def restore_scheduler(self, pipeline: Any) -> None:
        from omni_pipelines.cosmos3.folder import build_scheduler

        if self.record.get("scheduler"):
            pipeline.scheduler = build_scheduler(self.record["scheduler"], {}, self.source)

    def restore_adapters(self, pipeline: Any) -> None:
        if self._chosen_adapters and not self.record.get("adapters"):
            self._cannot_repeat("LoRA adapters whose files it does not name. Give them with --lora")
        weights: dict[str, float] = {}
        for adapter in self.record.get("adapters") or ():
            if not isinstance(adapter, dict):
                raise ValueError(f"The settings in {self.source} are damaged: see their adapters.")
            name = str(adapter.get("name"))
            name = name if name not in weights else f"{name}-{len(weights)}"  # A fused one's name may have been reused.
            if self._load_adapter(pipeline, name, adapter):
                weights[name] = adapter["weight"]
        if weights:
            pipeline.set_adapters(list(weights), list(weights.values()))

    def early_stop(self) -> dict[str, Any]:
        """The arguments that end a call after as many steps as the saved one took."""
        remaining = self.record.get("stopped_after")
        if not remaining:
            return {}

        def count_down(pipeline: Any, *_: Any) -> None:
            nonlocal remaining
            remaining -= 1
            pipeline._interrupt = remaining <= 0

        warnings.warn(f"{self.source} was stopped early, after {remaining} steps, and so is this one.", stacklevel=1)
        return {"callback_on_step_end": count_down}

    def _load_adapter(self, pipeline: Any, name: str, adapter: dict[str, Any]) -> bool:
        if not isinstance(adapter.get("source"), str) or adapter.get("weight") is None:
            self._cannot_repeat(f"the LoRA adapter {name!r}, which came from no file or had a weight for each layer")
            return False
        options = {key: str(adapter[key]) for key in ("weight_name", "subfolder", "revision") if adapter.get(key)}
        try:
            pipeline.load_lora_weights(adapter["source"], name, **options)
        except OSError as error:
            raise OSError(
                f"{self.source} was made with a LoRA adapter. Say where it is with --lora. {error}"
            ) from error
        if pipeline.transformer.adapter_origins[name]["digest"] != adapter.get("digest"):
            self._cannot_repeat(f"an earlier version of the LoRA adapter {adapter['source']}")
        return True

    def _cannot_repeat(self, cause: str) -> None:
        warnings.warn(f"The result will differ from {self.source}, which was made with {cause}.", stacklevel=1)
