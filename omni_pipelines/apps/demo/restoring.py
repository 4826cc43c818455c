"""Fills a form from the record in a saved file, and names whatever would make the result another."""

from collections.abc import Mapping
from typing import Any

from omni_pipelines.apps.demo import brush
from omni_pipelines.apps.demo.form import LABELS, Form
from omni_pipelines.apps.records import unrepeatable
from omni_pipelines.media.public_names import source_name

Record = Mapping[str, Any]

_TYPES: dict[str, Any] = {  # of the settings that have an input of their own
    **dict.fromkeys(("prompt", "negative_prompt"), str),
    **dict.fromkeys(("seed", "width", "height", "num_frames", "num_inference_steps"), int),
    **dict.fromkeys(("guidance_scale", "strength"), int | float),
    "enable_sound": bool,
}
_ALWAYS = {  # what every render of the page has, beside the model's defaults
    "recipe": "nvidia",
    "add_resolution_template": True,
    "add_duration_template": True,
    "add_negative_template": True,
    "enable_sound": False,
}
_MODEL_OPTIONS = ("dtype", "quantize", "attention_backend", "scheduler")


class Restored:
    """`values` has the inputs' new values by name, and `differences` says what the page cannot set."""

    def __init__(self, form: Form, record: Record) -> None:
        self.form = form
        self.backend = form.backend
        self.values: dict[str, Any] = {}
        self.differences: list[str] = []
        self._reset(record["settings"])
        self._restore_step_cache(record.get("cache"))
        self._restore_settings(record["settings"])
        self._restore_adapters(record.get("adapters") or [])
        self._compare_model(record)
        self.differences += unrepeatable(record)
        if record.get("stopped_after"):
            self.differences.append("an early stop")

    def status(self) -> str:
        if not self.differences:
            return "The settings are restored."
        named = ", ".join(dict.fromkeys(self.differences))
        return f"The settings are restored, except for these, so the result may differ: {named}."

    def _reset(self, settings: Record) -> None:
        """What is left on the page from earlier renders must not shape this one."""
        initial = {name: component.value for name, component in self.form.inputs.items() if name in _TYPES}
        others: dict[str, Any] = {
            "upsample": False,  # A saved prompt is the expanded one.
            "num_images_per_prompt": 1,
            "is_instruction": settings.keys().isdisjoint(("strength", "mask_image")),
        }
        cleared = {"image": None, "mask_image": brush.without_paint()}
        others |= {name: value for name, value in cleared.items() if name not in settings}
        self.values |= initial | {name: value for name, value in others.items() if name in self.form.inputs}

    def _restore_settings(self, settings: Record) -> None:
        usual = _ALWAYS | self.backend.defaults[self.form.mode] | (self.backend.tuned if self.values["cached"] else {})
        left_out = {"lora"}  # The record's `adapters` has them.
        if self.form.mode == "edit":
            left_out |= {"height", "width"}  # They follow the image.
        for name, value in settings.items():
            if name in self.form.inputs and isinstance(value, _TYPES.get(name, ())):
                self.values[name] = value
            elif name not in left_out and value != usual.get(name):
                self.differences.append(LABELS.get(name, name[:40]).lower())
        self.values["seed"] = str(self.values["seed"])

        # An empty box stands for the model's own negative prompt, so the page cannot ask for none.
        negative = settings.get("negative_prompt")
        if negative == usual.get("negative_prompt", ""):
            self.values["negative_prompt"] = ""
        elif isinstance(negative, str) and not negative.strip():
            self.differences.append("an empty negative prompt")

    def _restore_step_cache(self, saved: Record | None) -> None:
        self.values["cached"] = saved == self.backend.cache_record and self.form.mode in self.backend.cached_modes
        sets_only_defaults = saved is None or saved.get("method") == "steps"  # Those are among the saved settings.
        if not (self.values["cached"] or sets_only_defaults):
            self.differences.append("step cache")

    def _restore_adapters(self, saved: list[Any]) -> None:
        """Adapters are recognised by their content."""
        wanted = {str(adapter.get("digest")): adapter.get("weight") for adapter in saved}
        in_effect = self.backend.transformer.adapters_in_effect()
        given = {str(adapter.get("digest")): adapter["weight"] for adapter in in_effect}
        if self.form.adapters.names:
            given = self._choose_adapters(wanted)
        if len(wanted) != len(saved) or _rounded(wanted) != _rounded(given):
            self.differences.append("adapters")

    def _choose_adapters(self, wanted: Record) -> dict[str, Any]:
        """Sets the inputs as near to these weights as they go. Returns the weights that they then give, by digest."""
        adapters = self.form.adapters
        origins = self.backend.transformer.adapter_origins
        digests = {label: origins.get(name, {}).get("digest", "") for label, name in adapters.names.items()}
        labels = {digest: label for label, digest in digests.items() if isinstance(wanted.get(digest), int | float)}
        strengths = [wanted[digest] / adapters.usual_weight(label) for digest, label in labels.items()]
        slider = self.form.inputs["adapter_strength"]
        strength = min(slider.maximum, max(slider.minimum, min(strengths, default=1)))
        self.values |= {"adapters": list(labels.values()), "adapter_strength": strength}

        baked = {str(adapter.get("digest")): adapter["weight"] for adapter in self.backend.transformer.baked_adapters}
        return baked | {digest: strength * adapters.usual_weight(label) for digest, label in labels.items()}

    def _compare_model(self, record: Record) -> None:
        own = self.backend.pipelines[self.form.mode].model_record()
        if not _is_same_model(record, own):
            self.differences.append("model")
        self.differences += [name.replace("_", " ") for name in _MODEL_OPTIONS if record.get(name) != own.get(name)]
        self.differences += [f"this page's {change}" for change in own.get("not_recorded", ())]


def _is_same_model(record: Record, own: Record) -> bool:
    if record.get("model_digest"):
        return record["model_digest"] == own["model_digest"]
    has_same_name = source_name(record.get("model") or "") == source_name(own["model"] or "")
    return has_same_name and record.get("revision") == own.get("revision")


def _rounded(weights: Mapping[Any, Any]) -> dict[Any, Any]:
    return {digest: round(weight, 6) if isinstance(weight, float) else weight for digest, weight in weights.items()}
