"""Tests of assembling a runtime's log fragments into lines with secrets masked."""

import json
from urllib.parse import quote

import pytest

from fnplane_agent.lines import REDRAW_SECONDS, Assembler
from fnplane_agent.logs import LINE_BYTES, Fragment
from fnplane_agent.masking import Masker
from fnplane_agent.runtime import last_lines
from fnplane_agent.secrets import ACCOUNTS_SECRETS, values_of

TOKEN = "s3cret/t0ken"


def knowing(*values):
    (masker := Masker()).learn(values)
    return masker


def assemble(masker, *fragments):
    assembler = Assembler(masker, "")
    fragments = [it if isinstance(it, Fragment) else Fragment(0, it.encode(), "") for it in fragments]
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
    assert assemble(knowing(value), f"{printed}\n") == [shown]


def test_a_telemetrys_password_is_also_masked_as_its_header():
    masker = knowing(*values_of({ACCOUNTS_SECRETS: {"otel": {"username": "me", "password": "word"}}}))
    assert masker.mask("sent bWU6d29yZA== for word") == "sent *** for ***"


@pytest.mark.parametrize("size", [1000, LINE_BYTES - 20, LINE_BYTES])
def test_a_value_is_masked_wherever_fragments_and_pieces_are_cut(size):
    for padding in range(size - len(TOKEN) - 1, size + 2):
        text = "." * padding + TOKEN + "." * 2 * LINE_BYTES + "\n"
        pieces = assemble(knowing(TOKEN), *(text[at : at + size] for at in range(0, len(text), size)))
        assert "".join(pieces) == text.replace(TOKEN, "***").rstrip()
        assert max(map(len, pieces)) <= LINE_BYTES + len("***")


def test_a_line_of_the_other_stream_does_not_split_a_value():
    other = Fragment(0, b"other\n", "", stream=2)
    assert assemble(knowing(TOKEN), f"a {TOKEN[:5]}", other, f"{TOKEN[5:]}\n") == ["other", "a ***"]


def test_what_a_gap_or_an_excerpt_leaves_of_a_value_is_masked():
    after_gap = Fragment(0, f"{TOKEN[5:]} b\n".encode(), "", is_after_gap=True)
    assert assemble(knowing(TOKEN), f"a {TOKEN[:7]}", after_gap) == ["a ***", "*** b"]
    assert last_lines(f"{TOKEN[3:]}\n1%\r2%\r\n{TOKEN[:-2]}", knowing(TOKEN)) == "***\n2%\n***"


def test_replaced_values_are_kept_up_to_a_limit():
    masker = Masker()
    for number in range(40):
        masker.learn([f"<{number}>" * 5000])
    assert [masker.mask(f"<{number}>" * 5000) == "***" for number in (0, 20, 39)] == [False, True, True]


def test_a_bar_is_shown_by_its_latest_whole_state_every_few_seconds():
    assembler = Assembler(knowing(TOKEN), "")

    def after(now, data=""):
        lines = [*assembler.feed(Fragment(0, data.encode(), ""), now), *assembler.due(now)]
        return [line.text for line in lines]

    assert after(0, "\r1%") == after(1, f"\r2% {TOKEN}") == []
    assert after(REDRAW_SECONDS) == ["2% ***"]
    assert after(100) == after(101, "\r3% done" * 2000 + "\r4% d") == []
    assert [line.text for line in assembler.due(200)] == ["3% done"]
    assert after(201, "one\r5% done\r\n") == ["5% done"]
    assert assembler.seconds_until_due(202) is None
