"""`omni generate --from`: sets a call up as a saved file's record says, or says which flags that takes.

The file may be a stranger's. So what it names is used only if it lies nearby and has the recorded digest,
and nothing is downloaded for it.
"""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from omni_pipelines import Cosmos3Pipeline, saved_scheduler, step_cache_settings
from omni_pipelines.apps.cli.flags import as_flag
from omni_pipelines.apps.cli.nearby import candidates
from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.records import is_recorded_input, unrepeatable
from omni_pipelines.media.metadata import read_metadata
from omni_pipelines.media.migrate import implied_arguments, mask_has_changed_meaning, upgraded_settings
from omni_pipelines.media.public_names import bare_name, source_name
from omni_pipelines.media.weights import is_built_in, weights_digest
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.inputs import recorded
from omni_pipelines.spec.modes import SETTINGS, request_class
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.spec.resolve import layered

_FLAG_CHOICES = {"quantize": get_args(Quantize), "dtype": ("float32", "bfloat16", "float16")}
_INPUTS = [name for name, setting in SETTINGS.items() if setting.form is Path]
# A list here would ask for several samples, or name files that are not checked.
_SETTING_KINDS: dict[str, Any] = {
    **dict.fromkeys(("prompt", "negative_prompt", *_INPUTS), str),
    "seed": int,
    **dict.fromkeys(("controls", "guider"), dict),
}
_ADAPTER_KINDS: dict[str, Any] = {
    **dict.fromkeys(("name", "source", "weight_name", "subfolder", "digest"), str),
    "weight": int | float,
}


class Replay:
    def __init__(self, source: Path, *, allow_differences: bool = False) -> None:
        self.source = source
        self.record = read_metadata(source)
        self.mode: str = self.record["pipeline"]
        self.settings = upgraded_settings(self.record)
        self._adapters: list[dict[str, Any]] = list(self.record.get("adapters") or ())
        self._allow_differences = allow_differences
        self._missing: list[str] = []  # the flags that the user has to pass
        self._differences: list[str] = []
        self._check_record()
        self._chose_adapters = bool(self.settings.pop("lora", None))  # The record's `adapters` has their files.
        self._scheduler = saved_scheduler(self.record, source)

    def arguments(self, typed: dict[str, Any]) -> dict[str, Any]:
        """The file's settings under the typed ones, with each input that was found in place of its name."""
        arguments = layered(self.settings, typed)
        if arguments.get("seed") is None:
            raise ArgumentError("{} was made from a generator or latents, so it has no seed. Give `seed`.", self.source)
        self._differences += unrepeatable(self.record | {"settings": self.settings | typed})

        for name in _INPUTS:
            if arguments.get(name) is not None and name not in typed:
                arguments[name] = self._find_input(name, arguments[name])
                if arguments[name] is None:
                    flag = as_flag(SETTINGS[name].short_name or name)
                    self._missing.append(f"{flag} {_shown(self.settings[name])}")
        mask = arguments.get("mask_image")
        if mask and "mask_image" not in typed and mask_has_changed_meaning(self.record, mask):
            self._differences.append(
                "an earlier rule for masks, which also redrew bright parts beside transparent ones"
            )
        if "controls" not in typed and arguments.get("controls"):
            arguments["controls"] = self._find_controls(arguments["controls"])
        has_other_controls = set(arguments.get("controls") or ()) != set(self.settings.get("controls") or ())
        if has_other_controls and "control_weights" not in typed:
            arguments.pop("control_weights", None)
        return arguments | implied_arguments(self.record, arguments)

    def loading_flags(self, given: LoadingFlags) -> dict[str, Any]:
        """The record's values for the flags that the user left out."""
        names = ("attention_backend", "quantize", "dtype")
        flags = {name: self.record[name] for name in names if self.record.get(name) and not getattr(given, name)}
        if "hub" in flags.get("attention_backend", "").lower():  # Such a backend downloads its kernels.
            self._missing.append(f"--attention-backend {_quoted(flags['attention_backend'])}")
        if given.model is None:
            flags["model"] = self._find_model()
        is_from_hub = given.model == self.record.get("model") or not (given.model or flags["model"])
        if is_from_hub and self.record.get("revision") and given.revision is None:
            self._missing.append(f"--revision {_quoted(self.record['revision'])}")
        if not given.lora:
            self._require_adapter_files()
        return flags

    def require_complete(self) -> None:
        """Call it after `arguments` and `loading_flags`. One error names all the flags that they missed."""
        if self._missing:
            raise ValueError(
                f"What {self.source} names is used only if you give it, or if it lies unchanged beside that file or "
                f"under the working folder. If you trust it, pass: {' '.join(self._missing)}"
            )
        for cause in self._differences:
            self._cannot_repeat(cause)

    def check_weights(self, pipeline: Cosmos3Pipeline) -> None:
        """Another model is the user's choice, but other weights under the recorded name may be a surprise."""
        name, digest = self.record.get("model"), self.record.get("model_digest")
        if digest and source_name(pipeline.name_or_path) == name and pipeline.weights_digest != digest:
            self._cannot_repeat(f"other weights of {name}")

    def step_cache(self) -> dict[str, Any] | None:
        try:
            return step_cache_settings(self.record["cache"])
        except ValueError as error:
            raise ValueError(f"The step cache in {self.source} cannot be used. {error}") from None

    def restore_scheduler(self, pipeline: Cosmos3Pipeline) -> None:
        if self._scheduler is not None:
            pipeline.scheduler = self._scheduler

    def restore_adapters(self, pipeline: Cosmos3Pipeline) -> None:
        weights: dict[str, float] = {}
        for adapter in self._adapters:
            name = str(adapter.get("name"))
            name = name if name not in weights else f"{name}-{len(weights)}"  # A fused one's name may have been reused.
            if not any(_load_if_same(pipeline, name, path, adapter) for path in self._adapter_files(adapter)):
                self._missing += map(_lora_flag, self._adapters)
                self.require_complete()
            weights[name] = _weight_of(adapter)
        if weights:
            pipeline.set_adapters(list(weights), list(weights.values()))

    def early_stop(self) -> dict[str, Any]:
        """The arguments that end a call after as many steps as the saved one took."""
        remaining = self.record.get("stopped_after")
        if not remaining:
            return {}

        def count_down(pipeline: Cosmos3Pipeline, *_: Any) -> None:
            nonlocal remaining
            remaining -= 1
            pipeline._interrupt = remaining <= 0

        print(f"omni: {self.source} was stopped after {remaining} steps, and so is this one.", file=sys.stderr)
        return {"callback_on_step_end": count_down}

    def _check_record(self) -> None:
        """It may set only what we save ourselves, in the form that we save it in."""
        allowed = {name for name, setting in request_class(self.mode).settings().items() if setting.saved}
        if foreign := self.settings.keys() - allowed - {"guider"}:
            raise ValueError(f"{self.source} has the setting {min(foreign)!r}, which this version does not save.")
        damaged = [name for name, choices in _FLAG_CHOICES.items() if self.record.get(name) not in (None, *choices)]
        damaged += _of_wrong_kind(self.settings, _SETTING_KINDS)
        if any(_of_wrong_kind(adapter, _ADAPTER_KINDS) for adapter in self._adapters):
            damaged.append("adapters")
        controls = self.settings.get("controls")
        if isinstance(controls, dict) and _of_wrong_kind(controls, dict.fromkeys(controls, str)):
            damaged.append("controls")
        if damaged:
            raise ValueError(f"The settings in {self.source} are damaged: see their {damaged[0]}.")

    def _find_input(self, name: str, written: str) -> Path | None:
        files = filter(Path.is_file, candidates(written, self.source))
        return next((path for path in files if is_recorded_input(self.record, name, path)), None)

    def _find_controls(self, controls: dict[str, str | None]) -> dict[str, Path | None]:
        """A control without a file is derived from the video."""
        found = {kind: self._find_input(kind, written) for kind, written in controls.items() if written is not None}
        if None in found.values():  # The flag replaces all of them.
            for kind, written in controls.items():
                self._missing.append(f"--control {_quoted(kind)}" + ("" if written is None else f"={_shown(written)}"))
        return dict.fromkeys(controls) | found

    def _find_model(self) -> str | None:
        name, digest = self.record.get("model"), self.record.get("model_digest")
        if not name:
            raise ArgumentError("{} does not say which model made it. Give `model`.", self.source)
        if is_built_in(name):
            return name
        folders = filter(Path.is_dir, candidates(name, self.source) if digest else ())
        found = next((str(folder) for folder in folders if weights_digest(folder) == digest), None)
        if found is None:
            self._missing.append(f"--model {_quoted(name)}")
        return found

    def _require_adapter_files(self) -> None:
        """An adapter's digest shows only once it is in a model. That it has no file at all shows before."""
        if self._chose_adapters and not self._adapters:
            self._differences.append("LoRA adapters whose files it does not name. Give them with --lora")
        for adapter in [adapter for adapter in self._adapters if not adapter.get("source")]:
            self._differences.append(f"the LoRA adapter {adapter.get('name')!r}, which came from no file")
            self._adapters.remove(adapter)
        if not all(any(self._adapter_files(adapter)) for adapter in self._adapters):
            self._missing += map(_lora_flag, self._adapters)

    def _adapter_files(self, adapter: dict[str, Any]) -> Iterator[Path]:
        """By the source's name, and then by `weight_name`: the user may have downloaded one file of a repository."""
        for name in filter(None, (adapter["source"], adapter.get("weight_name"))):
            for path in candidates(name, self.source):
                folder = path / (adapter.get("subfolder") or "")
                if path.is_file():
                    yield path
                elif folder.resolve().is_relative_to(path.resolve()):
                    yield from sorted(filter(Path.is_file, folder.glob("*.safetensors")))

    def _cannot_repeat(self, cause: str) -> None:
        message = f"The result will differ from {self.source}, which was made with {_printable(cause)}."
        if not self._allow_differences:
            raise ValueError(f"{message} Pass --allow-differences to go on.")
        print(f"omni: {message}", file=sys.stderr)


def _of_wrong_kind(values: dict[str, Any], kinds: dict[str, Any]) -> list[str]:
    return [name for name, kind in kinds.items() if not isinstance(values.get(name), kind | None)]


def _load_if_same(pipeline: Cosmos3Pipeline, name: str, path: Path, adapter: dict[str, Any]) -> bool:
    try:
        pipeline.load_lora_weights(path, name)
    except (ValueError, OSError):  # It is another model's adapter, under the same name.
        return False
    is_same = bool(pipeline.transformer.adapter_origins[name]["digest"] == adapter.get("digest"))
    if not is_same:
        pipeline.delete_adapters(name)
    return is_same


def _weight_of(adapter: dict[str, Any]) -> float:
    return 1.0 if adapter.get("weight") is None else adapter["weight"]


def _lora_flag(adapter: dict[str, Any]) -> str:
    return f"--lora {_quoted(adapter['source'])}={_weight_of(adapter)}"


def _shown(written: str) -> str:
    return "FILE" if written == recorded(None) else _quoted(bare_name(written))


def _quoted(text: str) -> str:
    """The user may paste the flags into a shell."""
    return shlex.quote(_printable(text))


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))[:300]
