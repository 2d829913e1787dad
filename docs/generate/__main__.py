"""Writes the generated reference pages, and the JSON Schema of `fnplane.yaml`, into the repository."""

from pathlib import Path

from docs.generate import api, commands, description_schema, metrics, settings

REFERENCE_DIR = Path(__file__).parents[1] / "reference"
PAGES = {
    "api.md": api.render,
    "commands.md": commands.render,
    "metrics.md": metrics.render,
    "settings.md": settings.render,
}
"""The function that renders each page, by file name."""
SCHEMA_FILE = Path(__file__).parents[2] / "cli" / "fnplane" / "commands" / "fnplane.schema.json"

if __name__ == "__main__":
    for name, render in PAGES.items():
        (REFERENCE_DIR / name).write_text(render(), encoding="utf-8")
    SCHEMA_FILE.write_text(description_schema.render(), encoding="utf-8")
