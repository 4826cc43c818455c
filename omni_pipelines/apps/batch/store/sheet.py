"""The contact sheet: one page that shows every file of a batch, and fetches nothing but those files."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

SHEET = "index.html"
_HEAD = Path(__file__).with_name("sheet.html")
_PER_SECTION = 120  # figures, which fill whole rows of most widths
_FILTER = '<input type="search" aria-label="Filter" placeholder="Filter by prompt, name, status or label=value">'


def is_ours(path: Path) -> bool:
    """Whether the page may be replaced."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return b'content="omni-pipelines"' in file.read(200)


def contact_sheet(entries: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """The page in pieces. Its header comes last, when the counts are known, and the style puts it on top."""
    yield _HEAD.read_text(encoding="utf-8")
    yield f'<main data-per-section="{_PER_SECTION}"><section>\n'
    counts: Counter[str] = Counter()
    for index, entry in enumerate(entries):
        if index and index % _PER_SECTION == 0:
            yield "</section><section>\n"
        counts[entry["status"]] += 1
        yield _figure(entry)
    heading = ", ".join(f"{count} {status}" for status, count in counts.items())
    yield f"</section></main>\n<header><h1>{escape(heading)}</h1>{_FILTER}<output></output></header>\n"


def _figure(entry: Mapping[str, Any]) -> str:
    prompt, status = str(entry["settings"].get("prompt", "")), escape(entry["status"])
    address = quote(entry["file"], errors="replace")
    if entry["status"] != "done":
        reason = str(entry.get("error", "Not rendered yet"))
        media = f'<p class="{status}">{escape(reason)}</p>'
    elif address.endswith(".mp4"):
        media = f'<video src="{address}" controls loop muted preload="none"></video>'
    else:
        media = f'<a href="{address}"><img src="{address}" loading="lazy" alt="{escape(prompt[:100])}"></a>'
    labels = "".join(f"<mark>{escape(_label(*pair))}</mark> " for pair in entry.get("labels", {}).items())
    facts = escape(f"{entry['file']} · seed {entry.get('seed')}")
    caption = f'<div dir="auto">{escape(prompt)}</div> {labels}<small>{facts}</small>'
    return f'<figure data-status="{status}">{media}<figcaption>{caption}</figcaption></figure>\n'


def _label(name: str, value: Any) -> str:
    return f"{name}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
