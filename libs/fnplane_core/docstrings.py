"""Reads the docstrings of a class's attributes from its source, because Python does not keep them.

Pydantic's `use_attribute_docstrings` option could do the same. But it reads the source as each model is defined, which
would add about 250 ms to the start of `fnplane up`. This module reads the source only on demand.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise


def attribute_docstring(owner: type, attribute: str) -> str | None:
    """Return the docstring of an annotated attribute, or None if it has none.

    The class `owner` is searched first, and then its base classes.
    """
    for base in owner.__mro__:
        is_declared_here = attribute in inspect.get_annotations(base)
        if is_declared_here and (text := _docstrings_in(base.__module__).get((base.__name__, attribute))):
            return text
    return None


@cache
def _docstrings_in(module: str) -> dict[tuple[str, str], str]:
    """Return a module's attribute docstrings, by class and attribute name.

    The result is empty if the module's source is not available.
    """
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):
        return {}
    docstrings = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for statements in pairwise(node.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[node.name, name] = inspect.cleandoc(text).strip()
    return docstrings
