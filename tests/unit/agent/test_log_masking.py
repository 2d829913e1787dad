"""Tests of assembling a runtime's log fragments into lines with secrets masked."""

import json
from urllib.parse import quote

import pytest

from fnplane_agent.instances.secrets import ACCOUNTS_SECRETS_FILE, values_to_mask
from fnplane_agent.logs.lines import REDRAW_SECONDS, LineAssembler
from fnplane_agent.logs.masking import SecretMasker
from fnplane_agent.logs.reading import MAX_LINE_BYTES, LogFragment
from fnplane_agent.runtimes.base import log_excerpt

TOKEN = "s3cret/t0ken"


def masker_for(*values):
    (masker := SecretMasker()).update(values)
    return masker


def assemble(masker, *fragments):
    assembler = LineAssembler(masker, "")
    fragments = [it if isinstance(it, LogFragment) else LogFragment(0, it.encode(), "") for it in fragments]
    lines = [line for fragment in fragments for line in assembler.feed(fragment, 0)]
    return [line.text for line in (*lines, *assembler.finish())]


@pytest.mark.parametrize(
    ("value", "printed", "shown"),
    [
        (TOKEN, f"a {TOKEN} b {quote(TOKEN, safe='')}", "a *** b ***"),
        ('pä"ss\\word', json.dumps('pä"ss\\word'), '"***"'),
        ({"a": [{"b": "leaf"}], "pin": 123456, "on": True}, "a leaf, 123456, True", "a ***, ***, True"),
        ('{"key": "inner"}', "the inner one", "the *** one"),
        ("{\r\n  first\r\n  second\r\n}", "{ second }", "{ *** }"),
        ("Bearer abcdef", "token abcdef", "token ***"),
        (["abcdef", "abcd", "efgh"], "x abcdefgh x", "x *** x"),
        ([f"value-{number}." for number in range(100)], "x value-77. x", "x *** x"),
        ("on", "one", "one"),
    ],
)
def test_a_value_is_masked_in_the_forms_that_programs_print(value, printed, shown):
    assert assemble(masker_for(value), f"{printed}\n") == [shown]


def test_a_telemetrys_password_is_also_masked_as_its_header():
    masker = masker_for(*values_to_mask({ACCOUNTS_SECRETS_FILE: {"otel": {"username": "me", "password": "word"}}}))
    assert masker.mask("sent bWU6d29yZA== for word") == "sent *** for ***"


@pytest.mark.parametrize("size", [1000, MAX_LINE_BYTES - 20, MAX_LINE_BYTES])
def test_a_value_is_masked_wherever_fragments_and_pieces_are_cut(size):
    for padding in range(size - len(TOKEN) - 1, size + 2):
        text = "." * padding + TOKEN + "." * 2 * MAX_LINE_BYTES + "\n"
        pieces = assemble(masker_for(TOKEN), *(text[at : at + size] for at in range(0, len(text), size)))
        assert "".join(pieces) == text.replace(TOKEN, "***").rstrip()
        assert max(map(len, pieces)) <= MAX_LINE_BYTES + len("***")


def test_a_line_of_the_other_stream_does_not_split_a_value():
    other = LogFragment(0, b"other\n", "", stream=2)
    assert assemble(masker_for(TOKEN), f"a {TOKEN[:5]}", other, f"{TOKEN[5:]}\n") == ["other", "a ***"]


def test_partial_secret_at_a_gap_or_excerpt_edge_is_masked():
    after_gap = LogFragment(0, f"{TOKEN[5:]} b\n".encode(), "", is_after_gap=True)
    assert assemble(masker_for(TOKEN), f"a {TOKEN[:7]}", after_gap) == ["a ***", "*** b"]
    assert log_excerpt(f"{TOKEN[3:]}\n1%\r2%\r\n{TOKEN[:-2]}", masker_for(TOKEN)) == "***\n2%\n***"


def test_replaced_values_are_kept_up_to_a_limit():
    masker = SecretMasker()
    for number in range(40):
        masker.update([f"<{number}>" * 5000])
    assert [masker.mask(f"<{number}>" * 5000) == "***" for number in (0, 20, 39)] == [False, True, True]


def test_progress_bar_shows_its_latest_complete_state_every_few_seconds():
    assembler = LineAssembler(masker_for(TOKEN), "")

    def lines_at(now, data=""):
        lines = [*assembler.feed(LogFragment(0, data.encode(), ""), now), *assembler.due_lines(now)]
        return [line.text for line in lines]

    assert lines_at(0, "\r1%") == lines_at(1, f"\r2% {TOKEN}") == []
    assert lines_at(REDRAW_SECONDS) == ["2% ***"]
    assert lines_at(100) == lines_at(101, "\r3% done" * 2000 + "\r4% d") == []
    assert [line.text for line in assembler.due_lines(200)] == ["3% done"]
    assert lines_at(201, "one\r5% done\r\n") == ["5% done"]
    assert assembler.seconds_until_due(202) is None
