"""Pickling for a child process, in which every exception arrives as itself, with its traceback.

Plain pickle calls an exception's class with its `args`, which is wrong for most classes that have
an `__init__` of their own. So we fill in a new instance without calling that.
"""

import builtins
import pickle
import traceback
from io import BytesIO
from typing import Any, Final

_MAX_DEPTH: Final = 20  # of exceptions within exceptions


def pickled(value: object, within: tuple[BaseException, ...] = ()) -> bytes:
    pickler = _Pickler(data := BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.within = within
    pickler.dump(value)
    return data.getvalue()


class _Pickler(pickle.Pickler):
    within: tuple[BaseException, ...]  # the exceptions that this value is a part of

    def reducer_override(self, error: Any) -> Any:
        if not isinstance(error, BaseException):
            return NotImplemented
        if len(self.within) > _MAX_DEPTH or any(error is outer for outer in self.within):
            return Exception, (repr(error),)

        def part(value: object) -> bytes:
            """A part that would not survive, such as a socket, is replaced by its `repr`."""
            try:
                data = pickled(value, (*self.within, error))
                if not self.within:
                    pickle.loads(data)
            except Exception:
                return pickle.dumps(repr(value))
            return data

        kind = type(error)
        builtin = next(base for base in kind.__mro__ if base.__module__ == builtins.__name__)
        reduced: Any = builtin.__reduce__(error)  # type: ignore[call-arg]
        state: Any = object.__getstate__(error)
        slots = state[1] if isinstance(state, tuple) else {}
        attributes = {**(reduced[2] if len(reduced) > 2 else {}), **slots}
        if error.__traceback__ is not None:
            trace = "".join(traceback.format_exception(error)).rstrip()
            notes = attributes.get("__notes__", [])
            attributes["__notes__"] = [*notes, f"In the process that raised it:\n{trace}"]
        if error.__cause__ is not None:
            attributes["__cause__"] = error.__cause__
        arguments = reduced[1]
        if isinstance(error, BaseExceptionGroup):
            arguments = error.message, error.exceptions
        classes = [part(base) for base in kind.__mro__]
        parts = {name: part(value) for name, value in attributes.items()}
        return _rebuilt, (kind.__name__, classes, builtin, list(map(part, arguments)), parts)


def _rebuilt(
    name: str, classes: list[bytes], builtin: Any, arguments: list[bytes], parts: dict[str, bytes]
) -> BaseException:
    """A class that cannot be imported here is stood in for by one of that name and its bases."""
    found = [_loaded(each) for each in classes]
    kind: Any = found[0]
    if not isinstance(kind, type):
        kind = type(name, tuple(base for base in found if isinstance(base, type)), {})
    values = list(map(_loaded, arguments))
    try:
        error: BaseException = builtin.__new__(kind, *values)
    except TypeError:  # a class from an extension module, which has a layout of its own
        error = kind.__new__(kind, *values)
    try:
        builtin.__init__(error, *values)
    except TypeError:
        BaseException.__init__(error, *values)
    for attribute, data in parts.items():
        BaseException.__setattr__(error, attribute, _loaded(data))
    return error


def _loaded(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        return f"<could not be unpickled: {error}>"
