"""Writes every generated file into the repository."""

from collections.abc import Iterator
from pathlib import Path

from helm.generate import compute_plane, observability

ROOT = Path(__file__).parents[2]


def generated_files() -> Iterator[tuple[Path, str]]:
    """Yield the path and the content of each generated file."""
    quantities = Path(__file__).with_name("_quantities.tpl").read_text(encoding="utf-8")
    shared = {"templates/_quantities.tpl": "{{/* Copied by `python -m helm.generate`. */}}\n" + quantities}
    for chart, files in {"compute-plane": compute_plane.files(), "observability": observability.files()}.items():
        for name, text in (files | shared).items():
            yield ROOT / "helm" / chart / name, text


if __name__ == "__main__":
    for path, text in generated_files():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
