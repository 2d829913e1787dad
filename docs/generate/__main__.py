"""Writes the generated reference pages into the repository."""

from pathlib import Path

from docs.generate import api, commands, metrics, settings

REFERENCE_DIR = Path(__file__).parents[1] / "reference"
PAGES = {
    "api.md": api.render,
    "commands.md": commands.render,
    "metrics.md": metrics.render,
    "settings.md": settings.render,
}
"""The function that renders each page, by file name."""

if __name__ == "__main__":
    for name, render in PAGES.items():
        (REFERENCE_DIR / name).write_text(render(), encoding="utf-8")
