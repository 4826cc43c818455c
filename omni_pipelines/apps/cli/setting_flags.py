"""A flag for each setting that the requests declare."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field, make_dataclass
from typing import Annotated, Any, get_args, get_origin

import tyro

from omni_pipelines.spec.errors import Message
from omni_pipelines.spec.modes import MODES, SETTINGS

# The setting that each flag stands for.
SETTING_OF = {
    setting.short_name or name: name for name, setting in SETTINGS.items() if setting.form and setting.has_flag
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
    return flag, Annotated[kind, tyro.conf.arg(help=setting.help)], field(default=default)


def flags_first_used_by(mode: str) -> Any:
    """A dataclass of the flags that no earlier one of the `MODES` has."""
    own = [(flag, name) for flag, name in SETTING_OF.items() if _first_mode_with(name) == mode]
    fields = [_flag_field(*pair) for pair in own]
    return make_dataclass(f"{mode.title()}Flags", fields, kw_only=True)


def _first_mode_with(name: str) -> str:
    return next(mode for mode, request in MODES.items() if name in request.settings())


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


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@contextmanager
def naming_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Words an error with the flags that the user typed. `flags` has each argument's flag, as a field's name."""
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        # An `ArgumentError` is a message, and an error of a built-in class may hold one.
        message = next((part for part in (error, *error.args) if isinstance(part, Message)), None)
        if message is None:
            raise
        raise ValueError(message.render({name: as_flag(flag) for name, flag in flags.items()})) from error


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
