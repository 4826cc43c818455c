"""Reads the docstrings below a class's fields, which Python does not keep."""

import ast
import inspect
from functools import cache
from itertools import pairwise


def field_docstring(cls: type, name: str) -> str:
    """The docstring from the nearest class that has one for this field, on one line. It is empty if none has."""
    declaring = [base for base in cls.__mro__ if name in inspect.get_annotations(base)]
    return next((text for base in declaring if (text := _own_docstrings(base).get(name))), "")


@cache
def _own_docstrings(cls: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings
