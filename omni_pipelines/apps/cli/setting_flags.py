"""A flag for each setting that the requests declare."""

from dataclasses import field, make_dataclass
from typing import Annotated, Any, get_args, get_origin

import tyro

from omni_pipelines.apps.cli.flags import as_flag, flags_of
from omni_pipelines.spec.modes import MODES, SETTINGS

# The setting that each flag stands for.
SETTING_OF = {
    setting.short_name or name: name for name, setting in SETTINGS.items() if setting.form and setting.has_flag
}
_COUNTS = ("num_images_per_prompt", "num_videos_per_prompt")
_METAVARS = {
    "control": "NAME[=VIDEO]",
    "control_weight": "NAME=WEIGHT",
    "guidance_interval": "LOW HIGH",
    "control_guidance_interval": "LOW HIGH",
}


def _is_off_by_default(name: str) -> bool:
    fields = [request.model_fields[name] for request in MODES.values() if name in request.model_fields]
    return all(declared.default is False for declared in fields)


def _flag_field(flag: str, name: str) -> tuple[str, Any, Any]:
    setting = SETTINGS[name]
    kind: Any
    default: Any
    if get_origin(setting.form) is dict:  # The flag is repeated, with NAME=VALUE each time.
        kind, default = tyro.conf.UseAppendAction[tuple[str, ...]], ()
    elif setting.form is bool and _is_off_by_default(name):
        kind, default = tyro.conf.FlagCreatePairsOff[bool], False
    else:
        kind, default = setting.form | None, None
    return flag, Annotated[kind, tyro.conf.arg(help=setting.help, metavar=_METAVARS.get(flag))], field(default=default)


def _flags_of_mode(mode: str) -> str:
    return " ".join(flag for flag, name in SETTING_OF.items() if name in MODES[mode].settings())


# The help lists a flag only once, so each mode's heading gets those that no earlier heading has.
SETTING_GROUPS = {
    "Size": "width height resolution aspect_ratio frames fps",
    "Input files": "image mask video strength last_image audio",
    "Prompt processing": "negative_prompt negative_prompt_file upsample upsampler upsample_seed use_system_prompt "
    "add_resolution_template add_duration_template add_negative_template",
    "Sampling": f"count {_flags_of_mode('image')} cache",
    "Video": _flags_of_mode("video"),
    "Transfer": _flags_of_mode("transfer"),
    "Actions": _flags_of_mode("action"),
    "World models": _flags_of_mode("world"),
}
SettingFlags: Any = make_dataclass("SettingFlags", [_flag_field(*pair) for pair in SETTING_OF.items()], kw_only=True)


def given_settings(flags: Any) -> dict[str, Any]:
    """The flags that the user gave, under the settings' own names."""
    given = {}
    for declared in SettingFlags.__dataclass_fields__.values():
        value = getattr(flags, declared.name)
        name = SETTING_OF[declared.name]
        if value == declared.default:
            continue
        form = SETTINGS[name].form
        if get_origin(form) is dict:
            _, value_type = get_args(form)
            value = _pairs(as_flag(declared.name), value, value_type)
        given[name] = value
    return given


def flag_names(command: type) -> dict[str, str]:
    """The command's flag for each argument that an error may name."""
    names = {flag.field: flag.names[0] for flag in flags_of(command) if flag.names}
    renamed = {name: flag for flag, name in SETTING_OF.items()} | dict.fromkeys(_COUNTS, "count")
    return names | {name: names[flag] for name, flag in renamed.items() if flag in names}


def _pairs(flag: str, items: tuple[str, ...], value_type: type) -> dict[str, Any]:
    texts = {}
    for item in items:
        name, _, text = item.partition("=")
        texts[name] = text
    if len(texts) < len(items):
        raise ValueError(f"{flag} names a control twice.")
    if value_type is not float:
        return {name: text or None for name, text in texts.items()}
    try:
        return {name: float(text) for name, text in texts.items()}
    except ValueError:
        raise ValueError(f"{flag} takes NAME=NUMBER once for each control, as in edge=0.7") from None
