"""Tests how the Kubernetes runtime reads the image that a pod got, and names a pinned image in a new pod."""

import pytest

from fnplane_agent.runtimes.kubernetes.pods.image_pins import found_image, image_to_run, is_missing
from fnplane_contracts.images import FoundImage, ImagePin, ImageSource

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("image", "image_id", "source"),
    [
        ("python:3.12", f"docker.io/library/python@{DIGEST}", ImageSource.REGISTRY),
        ("docker.io/library/python", f"docker-pullable://python@{DIGEST}", ImageSource.REGISTRY),
        ("registry.lan:5000/a", f"registry.lan:5000/a@{DIGEST}", ImageSource.REGISTRY),
        ("registry.lan:5000/a:1", f"registry.lan:5000/b@{DIGEST}", ImageSource.OTHER_REPOSITORY),
        ("model:dev", f"docker.io/library/import-2026-01-01@{DIGEST}", ImageSource.OTHER_REPOSITORY),
        ("model:dev", DIGEST, ImageSource.HOST),
        ("model:dev", f"docker://{DIGEST}", ImageSource.HOST),
    ],
)
def test_a_container_status_says_where_its_image_can_be_found_again(image, image_id, source):
    assert found_image(image, image_id) == FoundImage(digest=DIGEST, source=source)


@pytest.mark.parametrize(
    ("source", "has_tag_moved", "name"),
    [
        (ImageSource.REGISTRY, False, f"registry.lan:5000/a@{DIGEST}"),
        (ImageSource.OTHER_REPOSITORY, False, "registry.lan:5000/a:1"),
        (ImageSource.OTHER_REPOSITORY, True, f"registry.lan:5000/a@{DIGEST}"),
        (ImageSource.HOST, False, "registry.lan:5000/a:1"),
        (ImageSource.HOST, True, DIGEST),
    ],
)
def test_a_preloaded_image_is_run_by_its_tag_until_that_moves(source, has_tag_moved, name):
    pin = ImagePin(digest=DIGEST, source=source, has_tag_moved=has_tag_moved)
    assert image_to_run("registry.lan:5000/a:1", pin) == name


@pytest.mark.parametrize(
    ("source", "error", "expected"),
    [
        (ImageSource.OTHER_REPOSITORY, f'failed to resolve reference "a@{DIGEST}": a@{DIGEST}: not found', True),
        (ImageSource.OTHER_REPOSITORY, f"reading manifest {DIGEST} in registry.lan/a: manifest unknown", True),
        (ImageSource.OTHER_REPOSITORY, f'failed to resolve reference "a@{DIGEST}": 401 Unauthorized', False),
        (ImageSource.OTHER_REPOSITORY, f'failed to resolve reference "a@{DIGEST}": connection refused', False),
        (ImageSource.OTHER_REPOSITORY, "registry.lan/worker:1: not found", False),
        (ImageSource.HOST, f'failed to pull image "{DIGEST}": pull access denied', True),
    ],
)
def test_only_a_pull_that_finds_no_such_image_shows_that_a_pin_is_missing(source, error, expected):
    assert is_missing(ImagePin(digest=DIGEST, source=source), error) == expected
