"""Loads a user's YAML with libyaml, keeping scalars as the text that was written, and noting each field's line."""

import re
from typing import Any, cast

import yaml
from yaml.composer import Composer, ComposerError

FieldPath = tuple[str | int, ...]

_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_TAGS = ("str", "int", "float", "bool", "timestamp", "value", "merge")
_MAX_SIZE, _NODE_SIZE = 2**23, 64
"""The limit on a file's characters with its aliases expanded, and the number that each node adds to them."""
_TABS_BEFORE_NOTHING = re.compile(rb"(?m)^\t[ \t]*(?=(#[^\0\n]*)?\r?$)")
"""The tabs that indent a comment or an empty line. YAML allows them, but libyaml does not."""


def load(content: bytes) -> tuple[object, dict[FieldPath, int]]:
    """Return the value of a file's one document that is not empty, and the line of each of its fields.

    Numbers and booleans are loaded as text, so that `1.10` does not become 1.1, nor `no` False. Validation later
    converts each to its field's type. Only a Helm chart's values keep their YAML types, as they would in Helm.
    Top-level fields that start with `x-` are left out, as they only hold anchors.
    """
    loader, documents = _Loader(_TABS_BEFORE_NOTHING.sub(b"", content)), []
    while loader.check_node():
        if (node := loader.get_node()) and node.tag != f"{_TAG_PREFIX}null":
            documents.append(node)
    if len(documents) > 1:
        raise RefusedYaml("has a second document; put each in a file of its own", documents[1].start_mark)
    return (loader.to_value(documents[0], ()) if documents else None), loader.lines


class RefusedYaml(Exception):
    """YAML that is well formed, but cannot be used."""

    def __init__(self, message: str, mark: Any) -> None:
        super().__init__(message)
        self.line: int = mark.line + 1


class _Loader(Composer, yaml.CSafeLoader):
    """Parses with libyaml, but composes nodes in Python, where aliases can be counted and deep nesting is safe."""

    def __init__(self, content: bytes) -> None:
        yaml.CSafeLoader.__init__(self, content)
        Composer.__init__(self)
        self.lines: dict[FieldPath, int] = {}
        self._size = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event: Any = self.peek_event()
        size_before = self._size
        if isinstance(event, yaml.AliasEvent):
            if (node := self.anchors.get(event.anchor)) is None:  # PyYAML's own error would quote the text.
                raise ComposerError(None, None, "an alias has no anchor", cast(Any, event.start_mark))
            self.get_event()
            self._size += self._sizes.get(node, _MAX_SIZE)  # A node has no size yet if it contains this alias.
        else:
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again.
            node = super().compose_node(parent, index)
            self._size += _NODE_SIZE + len(getattr(event, "value", ""))
            self._sizes[node] = self._size - size_before
        if self._size > _MAX_SIZE:
            raise RefusedYaml("is too large once its aliases are expanded", event.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, names = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise RefusedYaml(
                    "has a list or a mapping as a key; quote text that starts with { or [", key.start_mark
                )
            if key.value in names and key.tag != f"{_TAG_PREFIX}merge":
                raise RefusedYaml(f"{key.value}: is given twice", key.start_mark)
            names.add(key.value)
        return node

    def to_value(self, node: yaml.Node, path: FieldPath) -> object:
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if isinstance(node, yaml.MappingNode) and tag in ("map", "set"):
            self.flatten_mapping(node)
            pairs = [(key, value) for key, value in node.value if path or not key.value.startswith("x-")]
            self.lines |= {(*path, key.value): key.start_mark.line + 1 for key, _ in pairs}
            mapping = {key.value: self.to_value(value, (*path, key.value)) for key, value in pairs}
            return list(mapping) if tag == "set" else mapping
        if isinstance(node, yaml.SequenceNode) and tag in ("seq", "omap", "pairs"):
            self.lines |= {(*path, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self.to_value(item, (*path, index)) for index, item in enumerate(node.value)]
        if tag == "null":
            return None
        if not (isinstance(node, yaml.ScalarNode) and tag in _TEXT_TAGS):
            raise RefusedYaml("has a tag that fnplane does not know; quote text that starts with !", node.start_mark)
        # PyYAML would take `8080:80` for a number in base 60, which Helm does not.
        if tag in ("int", "float", "bool") and ":" not in node.value and _is_chart_value(path):
            try:
                return self.construct_object(node)
            except (ValueError, LookupError):
                raise RefusedYaml(f"is not a valid {tag}", node.start_mark) from None
        return node.value


def _is_chart_value(path: FieldPath) -> bool:
    match path:
        case ("values", *_) | ("gpuSpecification", "configuration", *_):
            return True
        case ("deploymentSpecifications", _, "configuration", *_):
            return True
    return False
