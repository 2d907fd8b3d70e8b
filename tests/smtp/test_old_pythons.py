"""Debian 12 has Python 3.11.2, whose `re` misreads some patterns that later ones read well."""

import pkgutil
import re
from importlib import import_module
from re import _parser

from pipeflow.servers import smtp


def possessive_bodies(node):
    if isinstance(node, tuple) and node and node[0] is _parser.POSSESSIVE_REPEAT:
        yield [str(operation) for operation, _ in node[1][2]]
    if isinstance(node, (tuple, list, _parser.SubPattern)):
        for child in node:
            yield from possessive_bodies(child)


def test_only_a_character_or_an_atomic_group_is_repeated_possessively():
    """Otherwise a round that fails may keep its text, and a whole header is taken for one field."""
    safe = [["LITERAL"], ["NOT_LITERAL"], ["IN"], ["ANY"], ["ATOMIC_GROUP"]]
    found = [
        (f"{module.name}.{name}", body)
        for module in pkgutil.walk_packages(smtp.__path__, f"{smtp.__name__}.")
        for name, value in vars(import_module(module.name)).items()
        if isinstance(value, re.Pattern)
        for body in possessive_bodies(_parser.parse(value.pattern, value.flags))
    ]
    assert found
    assert [(name, body) for name, body in found if body not in safe] == []
