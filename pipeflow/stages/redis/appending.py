"""`redisappend`: a batch of records in one command, and trimming."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Final

from ...extend import Logger, Login, Reconnection
from .client import Client
from .server import RedisUnavailable

MAX_BATCH: Final = 2000
MAX_RECORD: Final = 512 << 20  # Redis's own, past which it hangs up
_LARGE: Final = 1 << 20  # a script would copy it, while Redis serves nobody
_NODE: Final = 100  # Redis removes entries so many at a time, so trimming more often is no use

# One command for the batch. A full Redis refuses a script's first write or none, so it is whole.
_APPEND: Final = """
local stream, field, call = KEYS[1], ARGV[1], redis.call
for i = 2, #ARGV do call('XADD', stream, '*', field, ARGV[i]) end
"""

# Removes the excess, but nothing from the oldest entry that some group has yet to finish.
_TRIM: Final = """
local stream = KEYS[1]
local excess = redis.call('XLEN', stream) - tonumber(ARGV[1])
if excess <= 0 then return end
local function sortable(id)
  local time, number = id:match('(%d+)-(%d+)')
  return ('0'):rep(20 - #time) .. time .. ('0'):rep(20 - #number) .. number
end
local floor
for _, row in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  local group = {}
  for i = 1, #row, 2 do group[row[i]] = row[i + 1] end
  local oldest = redis.call('XPENDING', stream, group.name, '-', '+', 1)[1]
  for _, id in ipairs({group['last-delivered-id'], oldest and oldest[1]}) do
    if not floor or sortable(id) < sortable(floor) then floor = id end
  end
end
if floor then redis.call('XTRIM', stream, 'MINID', '~', floor, 'LIMIT', math.min(excess, 1e5)) end
"""


@dataclass(frozen=True)
class Settings:
    server: Login
    stream: str
    field: str
    encode: Callable[[Any], bytes]
    maxlen: int | None
    spare: bool
    timeout: float


class Appender:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._encode = settings.encode
        self._untrimmed = _NODE
        self._reconnection = Reconnection("Redis", Logger("pipeflow.redis"), settings.timeout)

    def prepare(self, record: Any) -> tuple[bytes, int]:
        value = self._encode(record)
        if (size := len(value)) > MAX_RECORD:
            raise ValueError(f"a record has {size:,} bytes; Redis takes {MAX_RECORD:,}")
        return value, size

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Callable[[list[bytes]], Awaitable[None]]]:
        async with aclosing(Client(self._settings.server, self._settings.timeout)) as client:
            yield partial(self._write, client)

    async def _write(self, client: Client, values: list[bytes]) -> None:
        size = MAX_BATCH if sum(map(len, values)) < len(values) * _LARGE else 1
        for start in range(0, len(values), size):
            await self._append(client, values[start : start + size])
        self._untrimmed += len(values)
        if self._untrimmed >= _NODE:
            await self._trim(client)

    async def _append(self, client: Client, values: list[bytes]) -> None:
        stream, field = self._settings.stream, self._settings.field
        while True:
            began = monotonic()
            try:
                if len(values) == 1:
                    await client.call(b"XADD", stream, "*", field, *values)
                else:
                    await client.call(b"EVAL", _APPEND, 1, stream, field, *values)
            except RedisUnavailable as error:
                if error.code == "OOM":
                    await self._trim(client)
                await self._reconnection.back_off(error, began, patient=False)
            else:
                self._reconnection.all_is_well()
                return

    async def _trim(self, client: Client) -> None:
        settings, self._untrimmed = self._settings, 0
        if settings.maxlen is None:
            return
        try:
            if settings.spare:
                await client.call(b"EVAL", _TRIM, 1, settings.stream, settings.maxlen)
            else:
                await client.call(b"XTRIM", settings.stream, "MAXLEN", "~", settings.maxlen)
        except RedisUnavailable:
            pass  # a later batch trims for this one too
