"""Harnesses, stand-ins and builders that the tests share. This package holds no tests."""

import pytest

pytest.register_assert_rewrite("tests.support.plane", "tests.support.commands", "tests.support.distributed_stack")
