"""Formats the Markdown that the generated pages share."""

import re
import textwrap
from collections.abc import Iterable

_WIDTH = 120
_MARKUP = re.compile(r"(`[^`]*`)|(?<!\S)([-*])(?!\S)|([<*])")


def page(title: str, *blocks: str) -> str:
    """Return a Markdown page made of the title, a note that the page is generated, and the given blocks.

    Empty blocks are skipped.
    """
    note = "<!-- Generated from the code by `make generate`. -->"
    return "\n\n".join(block.strip() for block in (f"# {title}", note, *blocks) if block) + "\n"


def paragraph(text: str) -> str:
    return _wrap(text, "")


def bullets(items: Iterable[str]) -> str:
    return "\n".join(_wrap(f"- {item}", "  ") for item in items)


def escape(text: str) -> str:
    """Escape `<`, `*` and a lone `-` in a docstring or help text, so that Markdown shows them literally.

    Code spans and all other markup are left unchanged.
    """
    return _MARKUP.sub(lambda match: match[1] or (f"`{match[2]}`" if match[2] else f"\\{match[3]}"), text)


def _wrap(text: str, indent: str) -> str:
    one_line = " ".join(text.split())
    return textwrap.fill(one_line, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
