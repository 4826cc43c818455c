"""The marks that make a field of a request a setting."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A marked field is saved with the result, and becomes a column of job files and a flag of `omni`.

    A field without this mark, such as a callback or a tensor, can only be given in Python and is never saved.

    Args:
        form: The plain type in which a user writes it in a flag or a cell. With None it has no flag and no column.
            The field's own type does the checking. A `Path` is an input file, and is saved by its name and digest.
        help: What `--help` says about it. In the reference, the field's docstring follows this.
        short_name: The flag's name, and another name for the column. The field's own name if left out.
        aliases: Other programs' names for it, with spaces between them. A dialect accepts those of its own program,
            and anywhere else they get a "Did you mean".
        per_sample: Samples may differ in it, so `Request.saved_settings` records it for each.
        saved: False for a setting whose effect is already part of another, as upsampling is of the prompt.
        has_flag: False if the command line has flags of its own for it.
    """

    form: Any
    help: str = ""
    short_name: str | None = None
    aliases: str = ""
    per_sample: bool = False
    saved: bool = True
    has_flag: bool = True


@dataclass(frozen=True)
class Input(Setting):
    """A setting whose checked value is a list, with one item for all prompts or one for each."""

    per_sample: bool = True
