"""Tests of the generator of request ids."""

from itertools import islice
from uuid import UUID

from fnplane_invocation.pipeline.request_ids import request_ids


def test_request_ids_are_distinct_version_4_uuids_in_canonical_form():
    ids = list(islice(request_ids(), 1000))
    assert len(set(ids)) == 1000
    assert ids == [str(UUID(id, version=4)) for id in ids]
