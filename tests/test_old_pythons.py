"""Debian 12 has Python 3.11.2, whose `re` misreads some patterns that later ones read well."""

import pkgutil
import re
from importlib import import_module
from re import _parser

from pipeflow import spec
from pipeflow.servers import http, smtp
from pipeflow.stages import files, text
from pipeflow.stages.files.csv_layout import open_test


def possessive_bodies(node):
    if isinstance(node, tuple) and node and node[0] is _parser.POSSESSIVE_REPEAT:
        yield [str(operation) for operation, _ in node[1][2]]
    if isinstance(node, (tuple, list, _parser.SubPattern)):
        for child in node:
            yield from possessive_bodies(child)


def patterns():
    yield "open_test", open_test(",;", True).__self__
    for package in smtp, http, spec, files, text:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for name, value in vars(import_module(module.name)).items():
                if isinstance(value, re.Pattern):
                    yield f"{module.name}.{name}", value


def test_only_a_character_or_an_atomic_group_is_repeated_possessively():
    """Otherwise a round that fails may keep its text, and a whole header is taken for one field."""
    safe = [["LITERAL"], ["NOT_LITERAL"], ["IN"], ["ANY"], ["ATOMIC_GROUP"]]
    found = [
        (name, body)
        for name, pattern in patterns()
        for body in possessive_bodies(_parser.parse(pattern.pattern, pattern.flags))
    ]
    assert found
    assert [(name, body) for name, body in found if body not in safe] == []
