"""Reads YAML jobs with JSON's rules for values, because under YAML's own, `no` is false and `16:9` is 969."""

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
_GLUED_COMMENT = re.compile(r" +#\S")  # as in "the #1 cube"
_MERGE = "tag:yaml.org,2002:merge"


def read_yaml(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each job with its line number. Scalar cells stay text, which their column's parser reads."""
    try:
        _check_events(text, path)
        for document in yaml.compose_all(text, _LOADER):
            for node in _as_list(document):
                value = _Job(path).read(node)
                if value is not None:
                    yield node.start_mark.line + 1, value
    except RecursionError:  # An alias may name what holds it.
        raise ValueError(f"{path} is nested too deeply.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", error)
        raise ValueError(f"{path}{line}: not valid YAML ({cause}). Text with ': ' in it needs quotes.") from None


def _as_list(node: Any) -> list[Any]:
    """The items of a sequence node, or else the node alone."""
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _check_events(text: str, path: Path) -> None:
    """This goes first, because the C loader recurses without a limit and would crash."""
    lines = [*re.split("[\n\x85\u2028\u2029]", text), ""]
    depth = 0
    for event in yaml.parse(text, _LOADER):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        require_within("nesting", depth, path)
        is_unquoted = isinstance(event, yaml.ScalarEvent) and not event.style
        if is_unquoted and _GLUED_COMMENT.match(lines[event.end_mark.line], event.end_mark.column):
            raise _fault(path, event, "YAML takes ' #' for a comment. Put the text in quotes.")


def _fault(path: Path, node: Any, cause: str) -> ValueError:
    return ValueError(f"{path}, line {node.start_mark.line + 1}: {cause}")


class _Job:
    """Reads one job. It expands aliases and merges within a size budget, because PyYAML sets no limit on them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.budget = 4 * limit("prompt_characters")

    def read(self, node: Any) -> Any:
        if not isinstance(node, yaml.MappingNode):
            return self._value(node, is_cell=True)
        own = Counter(self._name(key) for key, _ in node.value if key.tag != _MERGE)
        if twice := [key for key, count in own.items() if count > 1]:
            raise _fault(self.path, node, f"`{twice[0]}` is given twice.")
        return {key: self._value(item, is_cell=True) for key, item in self._pairs(node)}

    def _value(self, node: Any, *, is_cell: bool = False) -> Any:
        self._spend(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {key: self._value(item) for key, item in self._pairs(node)}
        is_plain = not node.style  # neither quoted nor a block scalar
        if node.tag.endswith(":null") or (is_plain and node.value.lower() == ".nan"):
            return None
        if is_plain and not is_cell and _JSON_SCALAR.fullmatch(node.value):
            return json.loads(node.value)
        return node.value

    def _pairs(self, node: Any) -> Iterator[tuple[str, Any]]:
        """Yields the pairs that `<<` merges in first, so that the node's own pairs override them."""
        if not isinstance(node, yaml.MappingNode):
            raise _fault(self.path, node, "only a mapping can be merged.")
        self._spend(node)
        for key, item in node.value:
            if key.tag == _MERGE:
                for source in reversed(_as_list(item)):
                    yield from self._pairs(source)
        for key, item in node.value:
            if key.tag != _MERGE:
                yield self._name(key), item

    def _name(self, key: Any) -> str:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(self.path, key, "a key should be text.")
        return key.value

    def _spend(self, node: Any) -> None:
        self.budget -= 1 + len(node.value)
        if self.budget < 0:
            raise _fault(self.path, node, "this job, with its aliases, is too large. See OMNI_MAX_PROMPT_CHARACTERS.")
