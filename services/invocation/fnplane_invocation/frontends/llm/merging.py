"""Merges streamed completion chunks into the single response that the server would have sent without streaming."""

from typing import Any

Json = dict[str, Any]

_FIRST_VALUE_WINS = frozenset({"index", "role", "id", "type", "finish_reason", "native_finish_reason", "stop_reason"})
_SEQUENCES = (str, list)


class CompletionMerger:
    """Merges the streamed chunks of one completion into a single response.

    Most fields are merged according to their JSON type: strings and lists are concatenated, and objects are merged
    recursively. The merger therefore preserves fields that it does not know by name, such as reasoning, log
    probabilities and a server's own extensions.
    """

    def __init__(self) -> None:
        self._fields: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, chunk: Json) -> None:
        for choice in chunk.pop("choices", None) or ():
            index = choice.setdefault("index", 0)
            if index in self._choices:
                _merge_delta(self._choices[index], choice)
            else:
                self._choices[index] = choice
        if all(chunk.values()):
            self._fields.update(chunk)
        else:  # An empty value does not replace an earlier one.
            self._fields = chunk | self._fields | {name: value for name, value in chunk.items() if value}

    def merged(self) -> Json:
        choices = [self._choices[index] for index in sorted(self._choices)]
        for choice in choices:
            choice.setdefault("finish_reason", None)
            if "text" not in choice:
                message = choice["message"] = {"content": None} | (choice.pop("delta", None) or {})
                message["role"] = message.get("role") or "assistant"
                for call in message.get("tool_calls") or ():
                    call.pop("index", None)
        object_type = (self._fields.get("object") or "chat.completion").removesuffix(".chunk")
        return self._fields | {"object": object_type, "choices": choices}


def _merge_delta(into: Json, part: Json) -> None:
    for name, value in part.items():
        existing = into.get(name)
        if existing is None or name in _FIRST_VALUE_WINS:
            into[name] = existing or value
        elif name == "name" and value == existing:  # Some servers repeat the name, and others send it in pieces.
            continue
        elif name == "tool_calls":
            _merge_tool_calls(existing, value or [])
        elif isinstance(value, dict):
            _merge_delta(existing, value)
        elif isinstance(value, _SEQUENCES):
            into[name] += value
        elif value is not None:
            into[name] = value


def _merge_tool_calls(calls: list[Json], parts: list[Json]) -> None:
    for part in parts:
        index = part.get("index")
        match = next((call for call in reversed(calls) if call.get("index") == index), None)
        # Some servers omit the index or give all tool calls the same one, and distinguish the calls by id.
        if match is None or (part.get("id") and match.get("id") and part["id"] != match["id"]):
            calls.append(part)
        else:
            _merge_delta(match, part)
