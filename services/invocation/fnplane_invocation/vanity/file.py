"""Loads the vanity file, and reloads it when it changes. Every error is reported with its line number."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from pydantic import ValidationError

from fnplane_core.errors import Misconfigured
from fnplane_invocation.vanity.model import Config, JsonEntry, ModelEntry, OpenAiHost, PathEntry

log = logging.getLogger(__name__)

_SURROGATE = re.compile(r"[\ud800-\udfff]")

Place = tuple[str | int, ...]


@dataclass
class Site:
    """The paths and the models that one vanity host name serves."""

    paths: dict[str, PathEntry] = field(default_factory=dict)
    models: dict[str, dict[str, ModelEntry]] = field(default_factory=dict)
    """The model entries, by endpoint path and then by model name."""


class Fault(Exception):
    """An invalid value in the vanity file. `location` is the sequence of keys that leads to it."""

    def __init__(self, place: Sequence[str | int], message: str) -> None:
        super().__init__(f"{'.'.join(map(str, place)) or 'the file'}: {message}")
        self.place = tuple(place)


class VanityFile:
    """The vanity file's last valid content, as virtual hosts by host name."""

    def __init__(self, path: Path) -> None:
        """Load the file. Raises `Misconfigured` if it is unusable, as there is no earlier version to fall back on."""
        self._path = path
        self._seen: bytes | None = self._read()
        self.sites = self._parse(self._seen)

    async def reload(self) -> None:
        """Reload the file if it has changed. If it is unusable, log that once and keep the last valid version."""
        seen, self._seen = self._seen, None
        try:
            self._seen = self._read()
            if self._seen != seen:
                self.sites = self._parse(self._seen)
                log.info("Reloaded %s", self._path)
        except Misconfigured as error:
            if self._seen != seen:
                log.error("%s. The last good file stays in use.", error)

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError as error:
            raise Misconfigured(f"FNPLANE_VANITY_FILE: {self._path} cannot be read: {error.strerror}") from None

    def _parse(self, text: bytes) -> dict[str, Site]:
        lines: dict[Place, int] = {}
        try:
            return _sites(_config(text, lines))
        except yaml.MarkedYAMLError as error:
            line, trouble = (error.problem_mark.line + 1 if error.problem_mark else 1), str(error.problem)
        except yaml.reader.ReaderError as error:
            line, trouble = text[: error.position].count(b"\n") + 1, f"is not UTF-8 text ({error.reason})"
        except RecursionError:
            line, trouble = 1, "is nested too deep"
        except Fault as fault:
            around = (_folded(fault.place[:depth]) for depth in range(len(fault.place), 0, -1))
            line, trouble = next((lines[place] for place in around if place in lines), 1), str(fault)
        raise Misconfigured(f"FNPLANE_VANITY_FILE: {self._path}, line {line}: {trouble}")


def _config(text: bytes, lines: dict[Place, int]) -> Config:
    """Parse and validate the file, and fill `lines` with the line number of each key.

    Scalars stay strings until pydantic converts them, so that a model named `1.10` or `no` keeps its name.
    """
    loader = yaml.SafeLoader(text)

    def plain(node: yaml.Node, place: Place) -> object:
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, (*place, index)) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            return None if node.tag.endswith(":null") else _text(node)
        if node not in flattened:
            _refuse_repeats([key for key, _ in node.value])
            loader.flatten_mapping(node)
            flattened.add(node)
        lines.update({_folded((*place, key.value)): key.start_mark.line + 1 for key, _ in node.value})
        return {_text(key): plain(value, (*place, str(key.value))) for key, value in node.value}

    flattened: set[yaml.Node] = set()
    try:
        root = loader.get_single_node()
    except (OverflowError, ValueError):  # PyYAML passes the digits of an escape to `chr` without checking them.
        raise yaml.MarkedYAMLError(
            problem="has a number that is out of range", problem_mark=loader.get_mark()
        ) from None
    try:
        return Config.model_validate((plain(root, ()) if root else None) or {})
    except ValidationError as error:
        # A misspelt field is reported as both unknown and missing. Prefer the unknown one, which has the useful line.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        said = {"extra_forbidden": "there is no such field", "model_type": "must be a mapping"}.get(first["type"])
        place = [part for part in first["loc"] if part != "[key]"]
        raise Fault(place, said or first["msg"].removeprefix("Value error, ")) from None


def _text(node: yaml.Node) -> str:
    if _SURROGATE.search(text := str(node.value)):
        raise yaml.MarkedYAMLError(problem="has an escape that is no character", problem_mark=node.start_mark)
    return text


def _refuse_repeats(keys: list[yaml.Node]) -> None:
    seen = set()
    for key in keys:
        if (name := str(key.value).lower()) in seen:
            raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        seen.add(name)


def _folded(place: Sequence[object]) -> Place:
    return tuple(str(part).lower() for part in place)


def _sites(config: Config) -> dict[str, Site]:
    sites: defaultdict[str, Site] = defaultdict(Site)
    if openai := config.hosts.openai:
        sites[openai.host].models = _models(openai)
    for key, host in config.hosts.vanity.items():
        site = sites[host.host]
        for name, entry in host.paths.items():
            if entry.path in site.paths or site.models.get(entry.path):
                raise Fault(("v2config", "vanity", key, "paths", name, "path"), "this host already serves it")
            site.paths[entry.path] = entry
    return dict(sites)


def _models(host: OpenAiHost) -> dict[str, dict[str, ModelEntry]]:
    models = {}
    for section, path, entries in host.sections():
        named = models[path] = {entry.model_name: entry for entry in reversed(entries.values())}
        for key, entry in entries.items():
            place = ("v2config", "openai", section, key)
            if named[entry.model_name] is not entry:
                raise Fault((*place, "modelName"), "this section already has it")
            for shadow in entry.shadow_model_names if isinstance(entry, JsonEntry) else ():
                if shadow == entry.model_name or shadow not in named:
                    raise Fault((*place, "shadowModelNames"), f"{shadow} is not another model of this section")
    return models
