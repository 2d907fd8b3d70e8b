"""What one consumer asks of its group. A step that must check before it acts is a script.

An entry's delivery counter is our count of its attempts. So it is set, never left to rise by
itself: claiming, renewing and releasing an entry are no attempts at it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final, NamedTuple

from .client import Client
from .protocol import Argument
from .server import RedisError

# A released entry was last delivered in 1970, so that any consumer may claim it at once.
_RELEASED_IDLE: Final = 10**12

_PRELUDE: Final = """
local stream, group, me = KEYS[1], ARGV[1], ARGV[2]
local function pending(id) return redis.call('XPENDING', stream, group, id, id, 1)[1] or {} end
local function keep(id, ...) redis.call('XCLAIM', stream, group, me, 0, id, 'JUSTID', ...) end
local result = {}
"""

# Not XAUTOCLAIM, which gives no counters, and looks at only ten entries for each that it may claim.
_CLAIM: Final = """
local rows = redis.call('XPENDING', stream, group, 'IDLE', ARGV[3], ARGV[4], '+', ARGV[5])
for i, row in ipairs(rows) do
  keep(row[1])
  result[i] = {row[1], row[4], row[3]}
  -- A reader that left could not take its name with it, while this was pending under that.
  if row[3] > tonumber(ARGV[6]) and #redis.call('XPENDING', stream, group, '-', '+', 1, row[2]) == 0
  then redis.call('XGROUP', 'DELCONSUMER', stream, group, row[2]) end
end
return result
"""

_TAKE: Final = """
for i = 3, #ARGV, 2 do
  local id = ARGV[i]
  local entry = redis.call('XRANGE', stream, id, id)[1]
  if not entry then
    redis.call('XACK', stream, group, id)
    table.insert(result, {id, {}})
  elseif pending(id)[2] == me then
    keep(id, 'RETRYCOUNT', ARGV[i + 1])
    table.insert(result, entry)
  end
end
return result
"""

_RENEW: Final = """
for i = 3, #ARGV do
  local owner = pending(ARGV[i])[2]
  if owner == me then keep(ARGV[i]) elseif owner then table.insert(result, ARGV[i]) end
end
return result
"""

_RELEASE: Final = """
for i = 3, #ARGV, 2 do
  if pending(ARGV[i])[2] == me then keep(ARGV[i], 'TIME', 1, 'RETRYCOUNT', ARGV[i + 1]) end
end
"""

# The copy comes first: if it is refused, the script ends before the XACK.
_BURY: Final = """
for i = 3, #ARGV, 3 do
  local id = ARGV[i]
  if pending(id)[2] == me then
    local fields = (redis.call('XRANGE', stream, id, id)[1] or {id, {}})[2]
    if #fields > 7000 then fields = {'pipeflow-fields', cjson.encode(fields)} end
    redis.call('XADD', KEYS[2], '*', 'pipeflow-id', id, 'pipeflow-group', group,
               'pipeflow-attempts', ARGV[i + 1], 'pipeflow-error', ARGV[i + 2], unpack(fields))
    redis.call('XACK', stream, group, id)
  end
end
"""

# Deleting a consumer forgets its pending entries, so the test and the deletion are one step.
_TIDY: Final = """
for _, row in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local it = {}
  for i = 1, #row, 2 do it[row[i]] = row[i + 1] end
  if it.pending == 0 and (it.name == ARGV[4] or it.name ~= me and it.idle > tonumber(ARGV[3])) then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, it.name)
  end
end
"""


@dataclass(frozen=True)
class Names:
    stream: str
    group: str
    consumer: str
    dead: str


class Pending(NamedTuple):
    id: bytes
    attempts: int
    released: bool


class Group:
    """Every method raises `RedisError`, and is safe to call again if its reply was lost."""

    def __init__(self, client: Client, names: Names) -> None:
        self.client = client
        self._names = names

    async def last_id(self) -> str:
        newest = await self.client.call(b"XREVRANGE", self._names.stream, "+", "-", "COUNT", 1)
        return str(newest[0][0].decode()) if newest else "0"

    async def create(self, start: str) -> None:
        names = self._names
        try:
            await self.client.call(b"XGROUP CREATE", names.stream, names.group, start, "MKSTREAM")
        except RedisError as error:
            if error.code != "BUSYGROUP":
                raise

    async def read(self, count: int, wait: float) -> list[Any]:
        """New entries, as pairs: the id, and the fields' names and values in turn."""
        names = self._names
        block: tuple[Argument, ...] = ("BLOCK", max(round(wait * 1000), 1)) if wait > 0 else ()
        reply = await self.client.call(
            b"XREADGROUP",
            *("GROUP", names.group, names.consumer, "COUNT", count, *block),
            *("STREAMS", names.stream, ">"),
            blocks_for=max(wait, 0),
        )
        return reply.popitem()[1] if reply else []

    async def own(self, page: int = 1000) -> list[Pending]:
        """All that is pending under this consumer's name."""
        names = self._names
        found: list[Pending] = []
        while True:
            start = _after(found[-1].id if found else None)
            rows = await self.client.call(
                b"XPENDING", names.stream, names.group, start, "+", page, names.consumer
            )
            found += (Pending(id, count, idle > _RELEASED_IDLE) for id, _, idle, count in rows)
            if len(rows) < page:
                return found

    async def claim(self, idle: float, after: bytes | None, count: int) -> list[Pending]:
        """Take over entries that nobody has touched for `idle` seconds."""
        rows = await self._script(
            _CLAIM, (round(idle * 1000), _after(after), count, _RELEASED_IDLE)
        )
        return [Pending(id, count, idle > _RELEASED_IDLE) for id, count, idle in rows]

    async def take(self, attempts: Iterable[tuple[bytes, int]]) -> list[Any]:
        """Count these attempts, and get the entries that are still ours. No fields: deleted."""
        return await self._script(_TAKE, chain(*attempts))  # type: ignore[no-any-return]

    async def acknowledge(self, ids: list[bytes]) -> None:
        await self.client.call(b"XACK", self._names.stream, self._names.group, *ids)

    async def renew(self, ids: Iterable[bytes]) -> list[bytes]:
        """Returns those that another consumer has claimed."""
        return await self._script_if_group(_RENEW, ids) or []

    async def release(self, attempts: Iterable[tuple[bytes, int]]) -> None:
        await self._script_if_group(_RELEASE, chain(*attempts))

    async def bury(self, failures: Iterable[tuple[bytes, int, str]]) -> None:
        await self._script_if_group(_BURY, chain(*failures), self._names.dead)

    async def lag(self) -> int | None:
        """The entries that are unread or pending; None if deletions leave Redis unable to say."""
        for group in await self.client.call(b"XINFO GROUPS", self._names.stream):
            if group[b"name"] == self._names.group.encode() and group.get(b"lag") is not None:
                return int(group[b"lag"] + group[b"pending"])
        return None

    async def tidy(self, idle: float, *, leaving: bool = False) -> None:
        """Delete the consumers that have nothing pending and are long silent, or are leaving."""
        await self._script(_TIDY, (round(idle * 1000), self._names.consumer if leaving else ""))

    async def _script(self, body: str, arguments: Iterable[Argument], *keys: str) -> Any:
        names = self._names
        keys = names.stream, *keys
        return await self.client.call(
            b"EVAL", _PRELUDE + body, len(keys), *keys, names.group, names.consumer, *arguments
        )

    async def _script_if_group(self, body: str, arguments: Iterable[Argument], *keys: str) -> Any:
        try:
            return await self._script(body, arguments, *keys)
        except RedisError as error:
            if error.code != "NOGROUP":
                raise
        return None


def _after(id: bytes | None) -> bytes:
    return b"-" if id is None else b"(" + id


def is_missing(error: RedisError) -> bool:
    """Whether `error` says that the group, or its whole stream, is not there."""
    return error.code == "NOGROUP"
