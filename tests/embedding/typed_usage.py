"""Code as a user writes it, for mypy and pyright. Each ignored error must really occur."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import Any, assert_type

import anyio

import pipeflow as pf


def size(text: str) -> int:
    return len(text)


async def fetch(url: str) -> bytes:
    return url.encode()


def insert(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


async def insert_some(texts: list[str]) -> list[int | Exception]:
    return [len(text) or KeyError() for text in texts]


def words(text: str) -> list[str]:
    return text.split()


async def lengths(texts: AsyncIterator[str]) -> AsyncIterator[int]:
    async for text in texts:
        yield len(text)


def report(failed: pf.Failed[str]) -> str:
    return failed.record


@pf.stage
async def repeat(io: pf.IO[int, str], text: str) -> None:
    async for count in io:
        await io.output(text * count)
        await io.output(count)  # type: ignore[arg-type]


texts = pf.source(["a"])
numbers = pf.source([1])


async def right() -> None:
    assert_type(await (texts | pf.map(size) | repeat("x")).collect(), list[str])
    careful = pf.map(fetch, retry=pf.Retry(3, on=OSError), timeout=1, errors=pf.map(report))
    assert_type(await (texts | pf.pool(careful, 64)).collect(), list[bytes])
    assert_type(await (texts | pf.pool(pf.throttle(9) | careful, 64)).collect(), list[bytes])
    assert_type((texts | pf.throttle(9)).collect_sync(), list[str])
    assert_type((texts | pf.batch(9)).collect_sync(), list[list[str]])
    assert_type((texts | pf.batch(9) | pf.map(insert)).collect_sync(), list[list[int]])
    assert_type((texts | pf.filter(size)).collect_sync(), list[str])
    assert_type((texts | pf.filter(bool)).collect_sync(), list[str])
    assert_type((texts | pf.map(len)).collect_sync(), list[int])
    assert_type((texts | pf.flat_map(words) | pf.transform(lengths)).collect_sync(), list[int])
    assert_type((texts | pf.map_batch(insert_some, 9)).collect_sync(), list[int])
    assert_type((texts | "copy").collect_sync(), list[Any])
    (texts | pf.map(lambda text: text.upper()) | pf.filter(lambda text: text.strip())).run_sync()
    async with pf.map_batch(insert, 9, within=1, executor="thread").service() as service:
        assert_type(await service.call("a"), int)
        await service.call(1)  # type: ignore[arg-type]
    send, receive = anyio.create_memory_object_stream[str]()
    await (texts | pf.to_stream(send)).run()
    async with (pf.from_stream(receive) | pf.map(size)).open() as records:
        assert_type(await pf.as_stream(records).receive(), int)
    assert_type((await pf.testing.probe(repeat("x"), [1])).delays, bool)


def with_lambdas() -> None:
    (texts | pf.pool("xlate", 4, key=lambda text: text.upper())).run_sync()
    upper = pf.map(lambda text: text.upper())
    (texts | upper | pf.flat_map(lambda text: text.split())).run_sync()
    (texts | pf.pool(pf.map(lambda text: text.upper()), 4, key=lambda text: text[0])).run_sync()
    (texts | pf.map_batch(lambda some: [text.upper() for text in some], 9)).run_sync()
    (texts | pf.branch(lambda text: text.isupper(), pf.map(lambda text: text.lower()))).run_sync()
    (texts | pf.recurse(upper, lambda text: text.split(), key=lambda text: text[0])).run_sync()
    assert_type((texts | pf.filter(lambda text: text.strip())).collect_sync(), list[str])
    assert_type((texts | pf.debounce(1, key=lambda text: text[0])).collect_sync(), list[str])
    assert_type((texts | pf.batch(9, key=lambda text: text[0])).collect_sync(), list[list[str]])


def links(page: bytes) -> list[str]:
    return page.decode().split()


def live() -> None:
    assert_type((texts | pf.recurse(pf.map(fetch), links, 9, key=str)).collect_sync(), list[bytes])
    assert_type(pf.merge(texts, texts).collect_sync(), list[str])
    assert_type((texts | pf.tee(pf.map(print)) | pf.debounce(1)).collect_sync(), list[str])
    either = pf.branch(size, pf.map(size), pf.map(fetch))
    assert_type((texts | either).collect_sync(), list[int | bytes])
    assert_type((texts | pf.pool(pf.batch(9) | pf.map(insert), 2)).collect_sync(), list[list[int]])
    assert_type((texts | pf.pool(pf.throttle(9), 2)).collect_sync(), list[str])
    assert_type((texts | pf.pool(pf.batch(9), 2)).collect_sync(), list[list[str]])


def wrong() -> None:
    _ = numbers | pf.map(size)  # type: ignore[arg-type]
    _ = texts | repeat("x")  # type: ignore[operator]
    _ = texts | pf.map(fetch) | pf.map(size)  # type: ignore[arg-type]
    _ = numbers | pf.pool(pf.map(size), 2)  # type: ignore[arg-type]
    _ = numbers | pf.throttle(9) | pf.map(size)  # type: ignore[arg-type]
    _ = numbers | pf.filter(bool) | pf.map(size)  # type: ignore[arg-type]
    _ = texts | pf.batch(9) | pf.map(size)  # type: ignore[arg-type]
    _ = numbers | pf.map_batch(insert, 9)  # type: ignore[arg-type]
    _ = numbers | pf.transform(lengths)  # type: ignore[arg-type]
    _ = numbers | pf.pool(pf.throttle(9) | pf.map(size), 2)  # type: ignore[arg-type]
    _ = numbers | pf.pool(pf.batch(9) | pf.map(insert), 2)  # type: ignore[arg-type]
    _ = numbers | pf.batch(9) | pf.map(insert)  # type: ignore[arg-type]
    (numbers | pf.batch(9, key=size)).run_sync()  # type: ignore[arg-type]
    (numbers | pf.filter(size)).run_sync()  # type: ignore[arg-type]
    (numbers | pf.tee(pf.map(size))).run_sync()  # type: ignore[arg-type]
    _ = numbers | pf.debounce(1) | pf.map(size)  # type: ignore[arg-type]
    _ = numbers | pf.recurse(pf.map(fetch), links)  # type: ignore[arg-type]
    repeat(1)  # type: ignore[arg-type]
    pf.map(size, executor="gpu")  # type: ignore[call-overload]


async def streams_keep_their_type() -> None:
    async with pf.flat_map(str.split).service() as service, service.stream("a b") as words:
        async for word in words:
            assert_type(word, str)
        assert_type(await service.call("a", timeout=1), str)


def measure_all(model: bytes, texts: list[str]) -> list[int]:
    return [len(model + text.encode()) for text in texts]


async def measure_later(model: bytes, texts: list[str]) -> list[int]:
    return measure_all(model, texts)


def limits_and_resources(texts: pf.Flow[Any, str]) -> None:
    plain = pf.map_batch(measure_all, 9, resource=lambda: nullcontext(b""))
    assert_type((texts | plain).collect_sync(progress=True), list[int])
    later = pf.map_batch(measure_later, 9, resource=lambda: nullcontext(b""))
    assert_type((texts | later).collect_sync(), list[int])
    assert_type((texts | pf.throttle(9, cost=len, key=str.lower)).collect_sync(), list[str])
