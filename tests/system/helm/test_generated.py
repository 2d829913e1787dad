"""Checks that the charts' generated files match their generator."""

from helm.generate.__main__ import generated_files


def test_generated_files_are_fresh():
    stale = [str(path) for path, text in generated_files() if not path.exists() or path.read_text() != text]
    assert not stale, "Run `python -m helm.generate`."
