"""YAML jobs, with JSON's rules for values: to YAML itself, `no` is false and `16:9` is 969."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from omni_pipelines.spec.limits import limit, require_within

_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9]\d{0,99})(\.\d+)?")
_MERGE = "tag:yaml.org,2002:merge"


def read_yaml(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each job with its line. A cell stays text, for its column to read."""
    lines = [*re.split("[\n\x85\u2028\u2029]", text), ""]
    try:
        _require_shallow(text, path)
        for document in yaml.compose_all(text, _LOADER):
            for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
                if (value := _Job(path, lines).read(node)) is not None:
                    yield node.start_mark.line + 1, value
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        cause = getattr(error, "problem", error)
        raise ValueError(f"{path}{line}: not valid YAML ({cause}). Text with ': ' in it needs quotes.") from None


def _require_shallow(text: str, path: Path) -> None:
    """Before the C loader sees it, which recurses until it crashes."""
    depth = 0
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            require_within("nesting", depth := depth + 1, path)
        depth -= isinstance(event, yaml.CollectionEndEvent)


class _Job:
    """Aliases and merges are followed here, within a budget, because the library's have none."""

    def __init__(self, path: Path, lines: list[str]) -> None:
        self.path, self.lines, self.budget = path, lines, 4 * limit("prompt_characters")

    def read(self, node: Any) -> Any:
        if not isinstance(node, yaml.MappingNode):
            return self._value(node, is_cell=True)
        own = Counter(self._name(key) for key, _ in node.value if key.tag != _MERGE)
        if twice := [key for key, count in own.items() if count > 1]:
            raise self._fault(node, f"`{twice[0]}` is given twice.")
        return {key: self._value(item, is_cell=True) for key, item in self._pairs(node)}

    def _value(self, node: Any, *, is_cell: bool = False) -> Any:
        self._spend(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {key: self._value(item) for key, item in self._pairs(node)}
        if not node.style and re.match(r" +#\S", self.lines[node.end_mark.line][node.end_mark.column :]):
            raise self._fault(node, "YAML takes ' #' for a comment. Put the text in quotes.")
        if node.tag.endswith(":null"):
            return None
        is_typed = not (is_cell or node.style) and _JSON_SCALAR.fullmatch(node.value)
        return json.loads(node.value) if is_typed else node.value

    def _pairs(self, node: Any) -> Iterator[tuple[str, Any]]:
        """What `<<` merges in comes first, so that the node's own pairs win."""
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(node, "only a mapping can be merged.")
        self._spend(node)
        for merged in (item for key, item in node.value if key.tag == _MERGE):
            for source in reversed(merged.value) if isinstance(merged, yaml.SequenceNode) else [merged]:
                yield from self._pairs(source)
        yield from ((self._name(key), item) for key, item in node.value if key.tag != _MERGE)

    def _name(self, key: Any) -> str:
        if not isinstance(key, yaml.ScalarNode):
            raise self._fault(key, "a key should be text.")
        return key.value

    def _spend(self, node: Any) -> None:
        self.budget -= 1 + len(node.value)
        if self.budget < 0:
            raise self._fault(node, "this job, with its aliases, is too large. See OMNI_MAX_PROMPT_CHARACTERS.")

    def _fault(self, node: Any, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {node.start_mark.line + 1}: {cause}")
