"""Harnesses, fake servers and probe functions that the tests share."""

import pytest

pytest.register_assert_rewrite("tests.support.plane", "tests.support.commands", "tests.support.distributed_stack")
