"""Checks that Markdown links resolve, and that every documentation page mentioned in another file exists."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).parents[3]
SKIPPED_DIRS = {"__pycache__", "node_modules", "shared", "0.1.0"}
FENCED_CODE = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
LINK_TARGET = re.compile(r"\]\(<?([^)\s>]+)|^\[[^\]]+\]: +(\S+)|\b(?:src|href)=\"([^\"]+)", re.MULTILINE)
NAMED_PAGE = re.compile(r'(?:"([^"\\\n]+)\\?" in )?(?<![\w/.-])(docs/[\w/-]+\.md)(#[\w-]+)?')
"""Matches a mention of a documentation page by its path, such as `docs/<page>.md`.

If the mention also names a section of the page, the match includes that. The two forms are `<path>#anchor` and
`"Heading" in <path>`.
"""


def repository_files(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [it for it in subdirectories if it not in SKIPPED_DIRS and (it == ".ci" or it[0] != ".")]
        yield from (Path(directory, name) for name in names)


def slug(heading: str) -> str:
    """Return the anchor that GitHub gives a heading."""
    text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
    return re.sub(r"[^\w -]", "", text.strip().lower()).replace(" ", "-")


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.+)", FENCED_CODE.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    counts = Counter(map(slug, headings))
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def resolves(path: Path, anchor: str) -> bool:
    return path.exists() and (not anchor or path.suffix != ".md" or anchor in anchors(path))


def broken_links(root: Path) -> Iterator[str]:
    for page in (path for path in repository_files(root) if path.suffix == ".md"):
        prose = re.sub(r"`[^`]*`", "", FENCED_CODE.sub("", page.read_text(encoding="utf-8")))
        for target in map("".join, LINK_TARGET.findall(prose)):
            path, _, anchor = unquote(target).partition("#")
            if not re.match(r"[a-z]+:", path) and not resolves(page.parent / path if path else page, anchor):
                yield f"{page.relative_to(root)}: {target}"


def missing_pages(root: Path) -> Iterator[str]:
    for file in repository_files(root):
        if file != Path(__file__):
            for heading, path, anchor in NAMED_PAGE.findall(file.read_text(encoding="utf-8", errors="replace")):
                if not resolves(root / path, anchor.lstrip("#") or slug(heading)):
                    yield f"{file.relative_to(root)}: {path}{anchor} {heading}".strip()


def test_every_relative_link_and_anchor_resolves():
    assert list(broken_links(ROOT)) == []


def test_every_page_and_heading_that_a_file_names_exists():
    assert list(missing_pages(ROOT)) == []


def test_broken_references_are_found(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text(
        "# Run `up`, twice\n\n```sh\n# Comment\n[x](in-code.md)\n```\n[x](#run-up-twice)"
    )
    (tmp_path / "README.md").write_text("[`x`](docs/a.md#comment) [x](gone.md) [x](docs) [x](https://example.com/b)")
    (tmp_path / "chart.yaml").write_text(r"See \"Gone\" in docs/a.md, \"Run up, twice\" in docs/a.md and docs/b.md.")
    assert list(broken_links(tmp_path)) == ["README.md: docs/a.md#comment", "README.md: gone.md"]
    assert sorted(missing_pages(tmp_path)) == [
        "README.md: docs/a.md#comment",
        "chart.yaml: docs/a.md Gone",
        "chart.yaml: docs/b.md",
    ]
