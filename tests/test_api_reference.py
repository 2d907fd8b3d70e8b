"""docs/api.md is made from the docstrings. Run this file to write it afresh."""

import enum
import importlib
import inspect
from functools import cached_property
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
MODULES = {
    "pipeflow": "pf",
    "pipeflow.testing": "pf.testing",
    "pipeflow.extend": "extend",
    "pipeflow.net": "net",
    "pipeflow.servers.tcp": "tcp",
    "pipeflow.servers.http": "http",
    "pipeflow.servers.smtp": "smtp",
}
FOR_THE_ENGINE = {"Receipt": ("ancestry", "share", "finish", "abandon")}
INTRODUCTION = """# API reference

This page lists the public names, as you have them after `import pipeflow as pf` and
`from pipeflow.servers import tcp, http, smtp`. The source has type annotations, which are left out
here. A name that `pipeflow.extend` shares with `pf` is listed once. See also
[the stages](stages.md) and [the lock queries](locks.md).

The entries use terms that these pages define:

| Terms | Page |
| --- | --- |
| Flow, peek, consume, stream, label, delay, stall, pool, process | [Record flow](record-flow.md) |
| Receipt, settle, hold, a record in hand, sever | [Writing stages](writing-stages.md#receipts) |
| Subroutine, connector, operand | [Specifications](specifications.md) |
| Dispatcher, dispatch order | [Testing](testing.md#results-that-depend-on-the-dispatch-order) |
| Step, fused, stepped, bell | [Extending pipeflow](extending.md#a-built-in-stage) |
"""


def signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and "<" in repr(default):
            default = ...
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def own_docstring(thing):
    text = inspect.cleandoc(
        vars(thing).get("__doc__") or "" if inspect.isclass(thing) else thing.__doc__ or ""
    )
    # A stage's syntax and example are on the stages page, and a dataclass makes up a docstring.
    made_up = text.startswith(f"{getattr(thing, '__name__', '')}(")
    return "" if made_up else text.split("\nSyntax:")[0].split("\nExample:")[0].strip()


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("pipeflow")]
    found = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    for name, member in found.items():
        function = getattr(member, "__func__", member)
        if name.startswith("_") or name in FOR_THE_ENGINE.get(kind.__name__, ()):
            continue
        if not getattr(function, "__doc__", None):
            continue
        summary = " ".join(own_docstring(function).split())
        if isinstance(member, property | cached_property):
            yield f"- `.{name}`: {summary}"
        elif inspect.isfunction(function):
            wait = "await " * inspect.iscoroutinefunction(function)
            yield f"- `{wait}.{name}{signature(function)}`: {summary}"


def entry(name, thing):
    if not inspect.isclass(thing):
        return [f"### `{name}`", f"`{thing.__name__}{signature(thing)}`", own_docstring(thing)]
    if issubclass(thing, enum.Enum):
        details = [f"- `{member.name}`: {member.value}" for member in thing]
    else:
        details = list(members(thing))
    return [f"### `{name}`", own_docstring(thing), "\n".join(details)]


def page():
    parts, seen = [INTRODUCTION.strip()], []
    for path, alias in MODULES.items():
        module = importlib.import_module(path)
        parts.append(f"## {path}")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            thing = getattr(module, name)
            is_again = alias == "extend" and any(thing is other for other in seen)
            if (inspect.isclass(thing) or inspect.isfunction(thing)) and not is_again:
                seen.append(thing)
                parts += entry(f"{alias}.{name}", thing)
    return "\n\n".join(filter(None, parts)) + "\n"


def test_the_api_reference_is_current():
    assert PAGE.read_text() == page(), "run: python tests/test_api_reference.py"


def test_every_name_in_extend_and_net_is_explained():
    for module in map(importlib.import_module, ["pipeflow.extend", "pipeflow.net"]):
        things = {name: getattr(module, name) for name in module.__all__}
        bare = [
            name
            for name, thing in things.items()
            if (inspect.isclass(thing) or inspect.isfunction(thing)) and not own_docstring(thing)
        ]
        assert bare == []


def test_every_public_exception_is_a_pipeflow_error():
    base = importlib.import_module("pipeflow").Error
    modules = map(importlib.import_module, [*MODULES, "pipeflow.locks"])
    things = [getattr(module, name) for module in modules for name in module.__all__]
    errors = [thing for thing in things if inspect.isclass(thing) and issubclass(thing, Exception)]
    assert len(errors) > 20
    assert [error for error in errors if not issubclass(error, base)] == []


if __name__ == "__main__":
    PAGE.write_text(page())
