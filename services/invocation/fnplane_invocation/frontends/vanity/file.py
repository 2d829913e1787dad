"""Loads the vanity file, which maps custom host names to functions, and reloads it when it changes.

If the file has errors, one of them is reported, with its line number.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from pydantic import ValidationError

from fnplane_contracts.errors import Misconfigured
from fnplane_invocation.frontends.vanity.model import JsonEntry, ModelEntry, OpenAiHost, PathEntry, VanityConfig

log = logging.getLogger(__name__)

_SURROGATE = re.compile(r"[\ud800-\udfff]")

YamlPath = tuple[str | int, ...]


@dataclass
class VirtualHost:
    """The URL paths and the OpenAI model names that one custom (vanity) host name maps to functions."""

    paths: dict[str, PathEntry] = field(default_factory=dict)
    models: dict[str, dict[str, ModelEntry]] = field(default_factory=dict)
    """The configuration of each model that the host serves, keyed by OpenAI endpoint path and then by model name."""


class VanityFileError(Exception):
    """Raised for an invalid value in the file that configures vanity hosts.

    `location` is the sequence of keys that leads to the value.
    """

    def __init__(self, location: Sequence[str | int], message: str) -> None:
        super().__init__(f"{'.'.join(map(str, location)) or 'the file'}: {message}")
        self.location = tuple(location)


class VanityFile:
    """The YAML file that maps custom (vanity) host names to functions.

    `hosts` holds the last valid content of the file, keyed by host name.
    """

    def __init__(self, path: Path) -> None:
        """Load the YAML file of vanity hosts at `path`. Raises `Misconfigured` if it is unreadable or invalid."""
        self._path = path
        self._content: bytes | None = self._read()
        self.hosts = self._parse(self._content)

    async def reload(self) -> None:
        """Reload the file if it has changed. If it is unusable, log that once and keep the last valid version."""
        previous, self._content = self._content, None
        try:
            self._content = self._read()
            if self._content != previous:
                self.hosts = self._parse(self._content)
                log.info("Reloaded %s", self._path)
        except Misconfigured as error:
            if self._content != previous:
                log.error("%s. The last good file stays in use.", error)

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError as error:
            raise Misconfigured(f"FNPLANE_VANITY_FILE: {self._path} cannot be read: {error.strerror}") from None

    def _parse(self, text: bytes) -> dict[str, VirtualHost]:
        lines: dict[YamlPath, int] = {}
        try:
            return _build_hosts(_load_config(text, lines))
        except yaml.MarkedYAMLError as error:
            line, message = (error.problem_mark.line + 1 if error.problem_mark else 1), str(error.problem)
        except yaml.reader.ReaderError as error:
            line, message = text[: error.position].count(b"\n") + 1, f"is not UTF-8 text ({error.reason})"
        except RecursionError:
            line, message = 1, "is nested too deep"
        except VanityFileError as error:
            ancestors = (_lowercase_path(error.location[:depth]) for depth in range(len(error.location), 0, -1))
            line, message = next((lines[location] for location in ancestors if location in lines), 1), str(error)
        raise Misconfigured(f"FNPLANE_VANITY_FILE: {self._path}, line {line}: {message}")


def _load_config(text: bytes, lines: dict[YamlPath, int]) -> VanityConfig:
    """Parse and validate the YAML that configures vanity hosts, and fill `lines` with each key's line number.

    Scalars stay strings until pydantic converts them, so that a model named `1.10` or `no` keeps its name.
    """
    loader = yaml.SafeLoader(text)

    def to_plain_data(node: yaml.Node, location: YamlPath) -> object:
        if isinstance(node, yaml.SequenceNode):
            return [to_plain_data(item, (*location, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return None if node.tag.endswith(":null") else _scalar_text(node)
        if node not in flattened:
            _reject_duplicate_keys([key for key, _ in node.value])
            loader.flatten_mapping(node)
            flattened.add(node)
        lines.update({_lowercase_path((*location, key.value)): key.start_mark.line + 1 for key, _ in node.value})
        return {_scalar_text(key): to_plain_data(value, (*location, str(key.value))) for key, value in node.value}

    flattened: set[yaml.Node] = set()
    try:
        root = loader.get_single_node()
    except (OverflowError, ValueError):  # PyYAML passes the digits of an escape to `chr` without checking them.
        raise yaml.MarkedYAMLError(
            problem="has a number that is out of range", problem_mark=loader.get_mark()
        ) from None
    try:
        return VanityConfig.model_validate((to_plain_data(root, ()) if root else None) or {})
    except ValidationError as error:
        # A misspelt field is reported as both unknown and missing. Prefer the unknown one, which has the useful line.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        message = {"extra_forbidden": "there is no such field", "model_type": "must be a mapping"}.get(first["type"])
        location = [part for part in first["loc"] if part != "[key]"]
        raise VanityFileError(location, message or first["msg"].removeprefix("Value error, ")) from None


def _scalar_text(node: yaml.Node) -> str:
    if _SURROGATE.search(text := str(node.value)):
        raise yaml.MarkedYAMLError(problem="has an escape that is no character", problem_mark=node.start_mark)
    return text


def _reject_duplicate_keys(keys: list[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if (name := str(key.value).lower()) in seen:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        seen.add(name)


def _lowercase_path(location: Sequence[object]) -> YamlPath:
    return tuple(str(part).lower() for part in location)


def _build_hosts(config: VanityConfig) -> dict[str, VirtualHost]:
    hosts: defaultdict[str, VirtualHost] = defaultdict(VirtualHost)
    if openai := config.hosts.openai:
        hosts[openai.host].models = _index_models(openai)
    for key, host in config.hosts.vanity.items():
        virtual_host = hosts[host.host]
        for name, entry in host.paths.items():
            if entry.path in virtual_host.paths or virtual_host.models.get(entry.path):
                raise VanityFileError(("v2config", "vanity", key, "paths", name, "path"), "this host already serves it")
            virtual_host.paths[entry.path] = entry
    return dict(hosts)


def _index_models(host: OpenAiHost) -> dict[str, dict[str, ModelEntry]]:
    models = {}
    for section, path, entries in host.sections():
        by_name = models[path] = {entry.model_name: entry for entry in reversed(entries.values())}
        for key, entry in entries.items():
            location = ("v2config", "openai", section, key)
            if by_name[entry.model_name] is not entry:
                raise VanityFileError((*location, "modelName"), "this section already has it")
            for shadow in entry.shadow_model_names if isinstance(entry, JsonEntry) else ():
                if shadow == entry.model_name or shadow not in by_name:
                    raise VanityFileError(
                        (*location, "shadowModelNames"), f"{shadow} is not another model of this section"
                    )
    return models
