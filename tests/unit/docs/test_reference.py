"""Checks that the manual's generated reference pages are up to date and cover every setting.

Also checks that every operation, parameter, response and field in the OpenAPI documents has a description.
"""

import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import pytest
from fastapi import FastAPI
from pydantic import BaseModel, Field, create_model

from docs.generate.__main__ import PAGES, REFERENCE_DIR
from docs.generate.documents import openapi_documents
from docs.generate.settings import SECTIONS
from fnplane_core.service import openapi
from fnplane_core.settings import Settings

ROOT = Path(__file__).parents[3]
NOT_SET_BY_USERS = {
    "ChildSettings",  # A supervisor passes these to its child processes.
    # The operator, the agent or the Helm chart sets these on the pods that it creates.
    "EvictBundlesSettings",
    "EvictSettings",
    "FetchBundleSettings",
    "FetchSettings",
    "KubernetesSettings",
    "OpenBaoBootstrapSettings",
    "OperatorSettings",
    "PrepareSettings",
    "RolesSettings",
    "RollbackSettings",
    "SidecarSettings",
    # This repeats a few of the agent's settings.
    "EarlyReportSettings",
}


def source_files() -> Iterator[tuple[str, str]]:
    """Yield the module name and the text of each Python file under cli/, libs/ and services/."""
    for parent in (ROOT / "cli", ROOT / "libs", *(ROOT / "services").iterdir()):
        for path in parent.rglob("*.py"):
            yield ".".join(path.relative_to(parent).with_suffix("").parts), path.read_text()


def undescribed(document) -> Iterator[str]:
    """Yield each operation, parameter, response and field of an OpenAPI document that has no description."""
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            parameters = {it["name"]: it for it in operation.get("parameters", ())}
            for name, part in ({"": operation} | parameters | operation["responses"]).items():
                if not part.get("description", "").strip():
                    yield f"{method.upper()} {path} {name}".strip()
    yield from undescribed_fields(document, "")


def undescribed_fields(node, owner: str) -> Iterator[str]:
    """Yield the undescribed properties of every schema under `node`, whether it is a component or inline."""
    if isinstance(node, list):
        for item in node:
            yield from undescribed_fields(item, owner)
    elif isinstance(node, dict):
        owner = node.get("title", owner)
        for name, field in node.get("properties", {}).items():
            if not field.get("description", "").strip():
                yield f"{owner}.{name}"
            yield from undescribed_fields(field, owner)
        yield from undescribed_fields([value for key, value in node.items() if key != "properties"], owner)


@pytest.mark.parametrize("name", PAGES)
def test_generated_page_is_fresh_whatever_the_environment(name, monkeypatch):
    for variable, value in {"COLUMNS": "30", "FNPLANE_PORT": "none", "XDG_DATA_HOME": "/elsewhere"}.items():
        monkeypatch.setenv(variable, value)
    assert (REFERENCE_DIR / name).read_text(encoding="utf-8") == PAGES[name](), "Run `make generate`."


def test_every_operation_parameter_and_field_has_a_description():
    missing = {service: list(undescribed(document)) for service, document in openapi_documents().items()}
    assert not any(missing.values()), missing


class Base(BaseModel):
    inherited: int
    """From the base class."""


class Sample(Base):
    """A sample request body, for testing that the docstrings of fields become OpenAPI descriptions."""

    aliased: int = Field(alias="otherName")
    """The first paragraph.

    The second.
    """
    explicit: int = Field(description="From the field.")
    """A docstring that must not appear in the OpenAPI document, because the field has its own `description`."""
    bare: int


def test_docstrings_become_descriptions_and_gaps_are_found():
    app, namesake = FastAPI(), create_model("Sample", __module__="json", inherited=(str, ...))

    @app.post("/functions/{function_id}/{other}")
    def create(function_id: str, other: str, body: Sample, flag: bool = False) -> namesake: ...

    openapi.install(app)
    document = app.openapi()
    (fields,) = (it["properties"] for it in document["components"]["schemas"].values() if "bare" in it["properties"])
    assert {name: field.get("description") for name, field in fields.items()} == {
        "inherited": "From the base class.",
        "otherName": "The first paragraph.\n\nThe second.",
        "explicit": "From the field.",
        "bare": None,
    }
    route = "POST /functions/{function_id}/{other}"
    assert set(undescribed(document)) == {route, f"{route} other", f"{route} flag", "Sample.bare", "Sample.inherited"}


def test_the_settings_page_covers_every_settings_class():
    modules = [import_module(name) for name, text in source_files() if re.search(r"^class \w+\(.*Settings", text, re.M)]
    classes = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Settings)
    }
    listed = {base for section in SECTIONS for kind in section.classes for base in kind.__mro__}
    assert {kind.__name__ for kind in classes - listed} == NOT_SET_BY_USERS


def test_the_settings_page_has_the_variables_that_are_read_without_a_settings_class():
    pattern = r'(?:getenv\("FNPLANE_|getenv\(f"\{PREFIX\}|\b_env(?:_flag)?\(")([A-Z_]+)"'
    names = {name for _, text in source_files() for name in re.findall(pattern, text)}
    page = (REFERENCE_DIR / "settings.md").read_text(encoding="utf-8")
    assert {"COMMIT", "PLANE", "SECRETS_DIR"} <= names
    assert not [name for name in names if f"`FNPLANE_{name}`" not in page]
