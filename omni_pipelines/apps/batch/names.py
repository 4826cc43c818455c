"""File names that stay inside their folder on every system."""

import re
import unicodedata

from omni_pipelines.media.files import digest_of

_LONGEST = 150  # bytes, which leaves room for a number and a suffix
_MOST_PARTS = 6
_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def safe_stem(name: str) -> str:
    stem = re.sub(r'[/\\:*?"<>|]', "_", unicodedata.normalize("NFC", name))
    if not stem.isprintable():
        stem = "".join(character if character.isprintable() else "_" for character in stem)
    stem = re.sub(r"^[.\s-]+|[.\s]+$", "_", stem) or "_"
    if len(stem.encode()) > _LONGEST:
        start = stem.encode()[: _LONGEST - 9].decode(errors="ignore")  # 9 bytes for the hyphen and the hash
        return f"{start}-{digest_of(name)[:8]}"
    return f"_{stem}" if _DEVICES.match(stem) else stem


def safe_path(name: str) -> str:
    """Slashes make class folders, unless the name is no plain path downwards. Then they become underscores."""
    parts = name.split("/")
    if len(parts) > _MOST_PARTS or any(part.strip() in ("", ".", "..") for part in parts):
        return safe_stem(name)
    return "/".join(map(safe_stem, parts))


def stays_inside(name: str) -> bool:
    """For a name from a manifest, which anyone may have edited."""
    return not {"", ".", ".."} & set(name.split("/")) and not {"\\", ":", "\0"} & set(name)


def stem_for(prompt: str, identity: str) -> str:
    """The stem for an unnamed job. It does not depend on the row's number, so rows can be added and moved."""
    opening = unicodedata.normalize("NFC", prompt[:80]).lower()
    words = re.findall(r"[^\W_]+", opening)
    slug = "-".join(words)[:32].rstrip("-")
    return f"{slug or 'job'}-{digest_of(identity)[:10]}"
