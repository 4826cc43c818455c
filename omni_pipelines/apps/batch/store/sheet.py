"""The contact sheet: one page that shows every file of a batch, and fetches nothing but those files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from omni_pipelines.apps.batch.store.attempts import attempt_of, rejected_name
from omni_pipelines.apps.batch.store.index import as_text
from omni_pipelines.apps.batch.store.log import HAS_SAMPLE, Entry

SHEET = "index.html"
_HEAD = Path(__file__).with_name("sheet.html")
_PER_SECTION = 120  # figures, which fill whole rows of most widths
_CONTROLS = """\
<input type="search" aria-label="Filter" placeholder="Filter by prompt, name, status, label=value or score&lt;0.8">
<select aria-label="Order" hidden><option value="1">Lowest score first</option>
<option value="-1">Highest score first</option><option value="0">In the jobs' order</option></select><output></output>
<div id="histogram" role="group" aria-label="Scores" hidden></div>
<div id="command" hidden><textarea aria-label="Command" rows="2" readonly></textarea>
<button type="button" id="copy">Copy</button><button type="button" id="untick">Clear</button><small></small></div>"""


def is_ours(path: Path) -> bool:
    """Whether the page may be replaced."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return b'content="omni-pipelines"' in file.read(200)


def contact_sheet(entries: Iterable[Entry]) -> Iterator[str]:
    """The page in pieces. Its header comes last, when the counts are known, and the style puts it on top."""
    yield _HEAD.read_text(encoding="utf-8")
    yield f'<main data-per-section="{_PER_SECTION}"><section>\n'
    counts: Counter[str] = Counter()
    shown = 0
    for entry in entries:
        counts[entry["status"]] += 1
        for figure in _figures(entry):
            if shown and shown % _PER_SECTION == 0:
                yield "</section><section>\n"
            shown += 1
            yield figure
    heading = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    yield f"</section></main>\n<header><h1>{escape(heading)}</h1>{_CONTROLS}</header>\n"


def label_text(name: str, value: Any) -> str:
    return f"{name}={as_text(value)}"


def _figures(entry: Entry) -> Iterator[str]:
    """One for the job, and one for each rejected attempt. Those are "retried" unless the job has given up."""
    status, attempts = entry["status"], entry.get("rejected", [])
    if status in HAS_SAMPLE:
        yield _figure(entry, entry, status, entry["file"])
    elif status != "rejected":
        yield _figure(entry, entry, status, None)
    for sample in attempts:
        verdict = "rejected" if status == "rejected" else "retried"
        yield _figure(entry, sample, verdict, rejected_name(entry["file"], sample))


def _figure(entry: Entry, sample: Mapping[str, Any], status: str, file: str | None) -> str:
    prompt = str(sample["settings"].get("prompt", ""))
    attributes = f'data-status="{escape(status)}"'
    facts = [entry["file"], f"seed {sample.get('seed')}"]
    if attempt_of(sample) > 1 or sample is not entry:
        facts.append(f"attempt {attempt_of(sample)}")

    notes = ""
    if file is None:
        media = f'<p class="{escape(status)}">{escape(sample.get("error", "Not rendered yet"))}</p>'
    else:
        media = _media(file, prompt)
        if "score" in sample:
            attributes += f' data-score="{sample["score"]}"'
            notes += f"<b>{sample['score']:.3g}</b> "
        if status in HAS_SAMPLE:
            notes += f'<label><input type="checkbox" autocomplete="off" value="{escape(file)}">Reject</label> '
        if status != "done":
            notes += f"<em>{status}{' by hand' if sample.get('by_hand') else ''}</em> "
        if "error" in sample:
            notes += f'<p class="failed">{escape(sample["error"])}</p>'

    labels = "".join(f"<mark>{escape(label_text(*pair))}</mark> " for pair in entry.get("labels", {}).items())
    caption = f'{notes}<div dir="auto">{escape(prompt)}</div> {labels}<small>{escape(" · ".join(facts))}</small>'
    return f"<figure {attributes}>{media}<figcaption>{caption}</figcaption></figure>\n"


def _media(file: str, prompt: str) -> str:
    address = quote(file, errors="replace")
    if address.endswith(".mp4"):
        return f'<video src="{address}" controls loop muted preload="none"></video>'
    return f'<a href="{address}"><img src="{address}" loading="lazy" alt="{escape(prompt[:100])}"></a>'
