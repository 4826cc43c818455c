"""The contact sheet: one page, without scripts, that shows every file of a batch."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from omni_pipelines.spec.files import input_paths

SHEET = "index.html"
_LONGEST_CAPTION = 400
_HEAD = """<!doctype html>
<meta name="generator" content="omni-pipelines">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Batch</title>
<style>
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
body { margin: 1.5rem }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(180px, 1fr)); gap: 1.2rem }
figure { margin: 0; overflow-wrap: anywhere; content-visibility: auto; contain-intrinsic-size: auto 250px }
img, video, figure > p { display: block; width: 100%; margin: 0 0 .4rem; border-radius: 6px }
figure > p { box-sizing: border-box; aspect-ratio: 1; padding: .8rem; background: #8882; overflow: auto }
.failed { color: #d33 }
small { display: block; opacity: .65 }
</style>
"""


def is_ours(path: Path) -> bool:
    """Whether the page may be replaced."""
    return not path.exists() or b'content="omni-pipelines"' in path.read_bytes()[:200]


def contact_sheet(entries: Sequence[Mapping[str, Any]]) -> str:
    counts = Counter(entry["status"] for entry in entries)
    heading = ", ".join(f"{count} {status}" for status, count in counts.items())
    figures = "".join(map(_figure, entries))
    return f"{_HEAD}<h1>{escape(heading)}</h1>\n<main>\n{figures}</main>\n"


def _figure(entry: Mapping[str, Any]) -> str:
    prompt = str(entry["settings"].get("prompt", ""))
    address = quote(entry["file"], safe="", errors="replace")
    caption = escape(prompt[:_LONGEST_CAPTION])
    if len(prompt) > _LONGEST_CAPTION:
        caption += "…"
    if entry["status"] != "done":
        reason = _without_folders(str(entry.get("error", "Not rendered yet")), entry["settings"])
        media = f'<p class="{escape(entry["status"])}">{escape(reason)}</p>'
    elif address.endswith(".mp4"):
        media = f'<video src="{address}" controls loop muted preload="metadata"></video>'
    else:
        media = f'<a href="{address}"><img src="{address}" loading="lazy" alt="{caption}"></a>'
    facts = escape(f"{entry['file']} · seed {entry.get('seed')}")
    return f'<figure>{media}<figcaption dir="auto">{caption}<small>{facts}</small></figcaption></figure>\n'


def _without_folders(message: str, settings: Mapping[str, Any]) -> str:
    """The page may be passed on, and a path would give away its owner's folders."""
    for path in input_paths(settings).values():  # These may have spaces in them.
        message = message.replace(path, Path(path).name)
    return re.sub(r"(?<![\w/])(?:[A-Za-z]:)?(?:[/\\]+[^\s/\\]+)+[/\\]+", "", message)
