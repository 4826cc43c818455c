"""The names that the package exports, with their signatures and docstrings. griffe reads them from the source."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import griffe

import omni_pipelines
from docgen import ROOT

_SECTIONS = {
    "Pipelines": "Cosmos3Pipeline Cosmos3ImagePipeline Cosmos3VideoPipeline Cosmos3TransferPipeline "
    "Cosmos3ActionPipeline Cosmos3OmniPipeline CosmosActionCondition Cosmos3VFMTransformer Parallelism Upsampler Judge",
    "Results": "ImageOutput VideoOutput ActionOutput SweepOutput Stats Plan CallFuture read_metadata",
    "Worlds": "Cosmos3WorldPipeline World CameraPath",
    "Caches": "SessionManager SeaCacheConfig StepPlanFitter KVCacheConfig TokenizationCacheConfig",
    "Text": "TextPipeline TextOutput TextUpdate TokenLogprobs InputProcessor",
    "Batches": "load_jobs Job render_batch BatchReport JobResult reject_samples export_batch ExportReport",
    "Apps": "train_lora TrainingOutput build_demo DemoLimits build_app ServerLimits",
    "Errors": "ArgumentError LimitError ContextLengthError JobFileError UnsafeContentError CheckpointError",
}
_FROM_ELSEWHERE = {"SeaCacheConfig": "This is diffusers' own class, for [SeaCache](../caches.md#step-caches)."}
_LISTED_WITH_THE_LIMITS = {"DemoLimits": "demo-limits", "ServerLimits": "server-limits"}
# Members that only the package itself uses.
_INTERNAL = {
    "Cosmos3Pipeline": "choosable_adapters weights_digest model_record",
    "Cosmos3VFMTransformer": "adapters_in_effect forward quantizes_step release_graphs resident",
    "ImageOutput": "select take",
    "VideoOutput": "select take",
    "Stats": "note_unrecorded changes input_digests weights",
    "InputProcessor": "current salted response_fields encode encode_chat last_turn_start ends_in_thought call_format",
    "Plan": "opening_frames completed",
    "DemoLimits": "for_checkpoint check_arguments check_plan largest_calls size_within most_frames",
    "ServerLimits": "require_plannable",
    "ArgumentError": "renamed",
}
_LISTED_FIRST = ("from_pretrained", "from_pipe", "__call__")
_PARAMETER_SECTIONS = (griffe.DocstringSectionKind.parameters, griffe.DocstringSectionKind.attributes)


def blocks() -> Iterator[str]:
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "models"], allow_inspection=False)
    package = loader.load("omni_pipelines")
    loader.load("omni_models")

    yield "# Python API"
    yield "Import every name on this page from `omni_pipelines`. [Settings](settings.md) has the arguments of a call."
    shown: dict[str, str] = {}  # each member's path, and the class under which it stands
    for heading, names in _SECTIONS.items():
        yield f"## {heading}"
        for name in names.split():
            yield f"### `{name}`"
            if name in _FROM_ELSEWHERE:
                yield _FROM_ELSEWHERE[name]
            elif (exported := package[name].final_target).is_class:
                yield from _class(exported, shown)
            else:
                yield from _function(exported)

    listed = " ".join(_SECTIONS.values()).split()
    others = ", ".join(f"`{name}`" for name in omni_pipelines.__all__ if name not in listed)
    yield "## Other exports"
    yield f"The apps are built on these as well. Unless a guide shows them, they may change in any release: {others}."


def _class(cls: Any, shown: dict[str, str]) -> Iterator[str]:
    yield from _docstring(cls)
    if cls.name in _LISTED_WITH_THE_LIMITS:
        yield f"[Limits](limits.md#{_LISTED_WITH_THE_LIMITS[cls.name]}) lists its fields."
    members = [member for member in _members(cls) if _is_documented(member, cls)]
    if parents := dict.fromkeys(shown[member.path] for member in members if member.path in shown):
        yield f"For its other members, see {' and '.join(f'[`{name}`](#{name.lower()})' for name in parents)}."
    own = [member for member in members if shown.setdefault(member.path, cls.name) == cls.name]
    own = [member for member in own if member.name not in _INTERNAL.get(cls.name, "").split()]

    if cls.name not in _LISTED_WITH_THE_LIMITS:
        yield from _attributes([member for member in own if member.is_attribute])
    for method in sorted(own, key=lambda member: member.name not in _LISTED_FIRST):
        if method.is_function:
            yield f"#### `{cls.name}.{method.name}`"
            yield from _function(method)


def _members(cls: Any) -> list[Any]:
    inherited = [member.final_target for member in cls.inherited_members.values()]
    return [*(member for member in cls.members.values() if not member.is_alias), *inherited]


def _is_documented(member: Any, cls: Any) -> bool:
    """A record's fields are all listed. Any other member has to have a docstring."""
    if member.name.startswith("_") and member.name not in ("__init__", "__call__"):
        return False
    is_record = "dataclass" in cls.labels or {"NamedTuple", "BaseModel"} & set(map(str, cls.bases))
    is_field = member.is_attribute and member.annotation is not None and "property" not in member.labels
    return bool(member.docstring or (is_record and is_field))


def _attributes(members: list[Any]) -> Iterator[str]:
    described = [member for member in members if member.docstring]
    yield "\n".join(_item(member.name, _default_note(member), member.docstring.value) for member in described)
    if others := [f"`{member.name}`{_default_note(member)}" for member in members if not member.docstring]:
        yield f"{'Other fields' if described else 'Fields'}: {', '.join(others)}."


def _default_note(field: Any) -> str:
    value = field.value if "class-attribute" in field.labels or "dataclass" in field.parent.labels else None
    if isinstance(value, griffe.ExprCall) and str(value.function) == "Field":
        value = next((argument for argument in value.arguments if not isinstance(argument, griffe.ExprKeyword)), None)
    if value in (None, "None") or isinstance(value, griffe.ExprCall):
        return ""
    return f" (`{_source_of(value)}`)"


def _source_of(value: Any) -> str:
    """A constant's value stands in place of its name, which would tell a reader nothing."""
    if isinstance(value, griffe.ExprName) and value.name.isupper():
        module, _, name = value.canonical_path.rpartition(".")
        value = repr(getattr(import_module(module), name))
    return str(value).replace("'", '"')


def _item(name: str, note: str, text: str) -> str:
    return f"- **`{name}`**{note}: {' '.join(text.split())}".removesuffix(": ")


def _function(function: Any) -> Iterator[str]:
    yield f"```python\n{_signature(function)}\n```"
    yield from _docstring(function)


def _signature(function: Any) -> str:
    """Without annotations, which would bury the names and defaults. Long ones are wrapped between parameters."""
    kinds = griffe.ParameterKind
    words: list[str] = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is kinds.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            words.append(stars + parameter.name)
        elif parameter.default is None:
            words.append(parameter.name)
        else:
            words.append(f"{parameter.name}={_source_of(parameter.default)}")

    lines = [f"{function.name}("]
    for word in words:
        if len(lines[-1]) + len(word) > 76:
            lines.append("    ")
        lines[-1] += f"{word}, "
    return "\n".join(map(str.rstrip, lines)).removesuffix(",") + ")"


def _docstring(documented: Any) -> Iterator[str]:
    if documented.docstring is None:
        return
    for section in griffe.parse_google(documented.docstring, warnings=False):
        if section.kind is griffe.DocstringSectionKind.text:
            yield section.value
        elif section.kind in _PARAMETER_SECTIONS:
            yield "\n".join(_item(item.name, "", item.description) for item in section.value)
        elif section.kind is griffe.DocstringSectionKind.raises:
            yield "\n".join(_item(str(item.annotation), " is raised", item.description) for item in section.value)
        else:  # Returns or Yields
            yield f"{section.kind.value.title()}: {' '.join(item.description for item in section.value)}"
