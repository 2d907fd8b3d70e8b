"""How a record becomes the bytes of a message, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from ...graph.steps import require_plain

T = TypeVar("T", default=Any)


@dataclass(frozen=True)
class Codec(Generic[T]):
    """How a record becomes the bytes of a broker's message, and back."""

    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]

    def __post_init__(self) -> None:
        require_plain(self.encode, "encode")
        require_plain(self.decode, "decode")


def codec_of(codec: Codec[Any] | str) -> Codec[Any]:
    """The codec of this name; or a user's own, made to check that it gives bytes."""
    if isinstance(codec, Codec):
        return Codec(_checked(codec.encode), codec.decode)
    if codec == "text":
        return Codec(_encode_text, bytes.decode)
    if codec == "bytes":
        return Codec(lambda record: memoryview(record).tobytes(), bytes)
    if codec == "json":
        return _json()
    raise ValueError("the codec is text, bytes, json or, from Python, a Codec")


def _checked(encode: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    def checked(record: Any) -> bytes:
        if type(value := encode(record)) is not bytes:
            raise TypeError(f"a codec must give bytes, not {type(value).__name__}")
        return value

    return checked


def _encode_text(record: str) -> bytes:
    if not isinstance(record, str):
        raise TypeError(f"a {type(record).__name__} is not text: give the stage a codec")
    return record.encode()


def _json() -> Codec[Any]:
    import json

    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    read_value = json.JSONDecoder().scan_once  # type: ignore[attr-defined]

    def decode(data: bytes) -> Any:
        # Half the time of `loads` for a small message goes on looking for blanks around it.
        text = data.decode()
        try:
            record, end = read_value(text, 0)
            if end == len(text):
                return record
        except (ValueError, StopIteration):
            pass
        return json.loads(text.removeprefix("\ufeff"))

    return Codec(lambda record: encode(record).encode(), decode)
