"""One connection to Redis, made again when it is lost. Only this module imports coredis.

It uses coredis's connections, beneath its pool: a stage must know when a reply was lost, and must
never have a command sent twice behind its back.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Final

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup
from coredis import exceptions
from coredis.connection import (
    BaseConnection,
    BaseConnectionParams,
    TCPConnection,
    TCPLocation,
    UnixDomainSocketConnection,
    UnixDomainSocketLocation,
)
from coredis.parser import Parser

from ...extend import Login
from .server import RedisError, RedisUnavailable, database_of

Argument = bytes | str | int

# coredis makes the codes that it knows into classes, and takes them off the message.
_CODES: Final[dict[object, str]] = {
    kind: code for code, kind in Parser.EXCEPTION_CLASSES.items() if isinstance(kind, type)
}
_PASSING: Final = frozenset(
    [
        "BUSY",
        "MASTERDOWN",
        "MISCONF",
        "NOGROUP",
        "NOREPLICAS",
        "OOM",
        "READONLY",
        "TRYAGAIN",
        "UNBLOCKED",
    ]
)


class Client:
    """For one task, one command at a time."""

    def __init__(self, server: Login, timeout: float, tasks: TaskGroup) -> None:
        self._server = server
        self._timeout = timeout
        self._tasks = tasks
        self._session: _Session | None = None

    async def call(self, command: bytes, *arguments: Argument, blocks_for: float = 0) -> Any:
        """Connect if need be, send the command once, and return its reply.

        Raises `RedisError`. After `RedisUnavailable`, the command may or may not have run.
        """
        failure: RedisError = RedisUnavailable(
            f"Redis at {self._server} did not answer in {self._timeout:g} seconds"
        )
        try:
            with anyio.move_on_after(self._timeout + blocks_for):
                connection = await self._connection()
                return await connection.create_request(command, *arguments)
        except RedisError:
            raise
        except Exception as error:
            failure = self._explain(error)
        except BaseException:
            self._disconnect()  # or a blocked read would go on taking entries for nobody
            raise
        if isinstance(failure, RedisUnavailable) and failure.code != "NOGROUP":
            self._disconnect()  # after a failover, the name may lead to another server
        # Unchained: coredis's frames and messages may hold the password.
        raise failure

    async def _connection(self) -> BaseConnection:
        if self._session is None or not self._session.connection.usable:
            self._disconnect()
            connection = await anyio.to_thread.run_sync(self._prepare)
            session = self._session = _Session(connection())
            self._tasks.start_soon(session.run)
            await session.opened.wait()
            if session.error is not None:
                raise session.error
        return self._session.connection

    def _prepare(self) -> Callable[[], BaseConnection]:
        """Read the files that a connection needs."""
        server = self._server
        options: BaseConnectionParams = {
            "username": server.user,
            "password": server.read_password(),
            "db": int(database_of(server)),
            "ssl_context": server.load_tls(),
        }
        if not server.host:
            socket = UnixDomainSocketLocation(server.path)
            return lambda: UnixDomainSocketConnection(socket, **options)
        return lambda: TCPConnection(TCPLocation(server.host, server.port), **options)

    def _disconnect(self) -> None:
        if self._session is not None:
            self._session.scope.cancel()
            self._session = None

    def _explain(self, error: BaseException) -> RedisError:
        where = f"Redis at {self._server}"
        if isinstance(error, exceptions.ResponseError | exceptions.StreamConsumerError):
            reply = f"{_CODES.get(type(error), '')} {error}".strip()
            # A server that does not know a command quotes its arguments.
            reply = reply.partition(", with args")[0].partition(" script: ")[0]
            code = reply.partition(" ")[0]
            if isinstance(error, exceptions.RedisClusterError):
                return RedisError(f"{where} is in cluster mode, which is not supported", code)
            is_gone = reply.endswith("no such key")  # a stream, which joining makes again
            code = "NOGROUP" if is_gone else code
            kind = RedisUnavailable if code in _PASSING else RedisError
            return kind(f"{where} answered: {reply}", code)
        while not isinstance(error, ssl.SSLError) and (under := _beneath(error)):
            error = under
        if isinstance(error, ssl.SSLCertVerificationError):
            return RedisError(f"{where} is not trusted: {error.verify_message}")
        if isinstance(error, exceptions.InvalidResponse):
            return RedisError(f"what answers at {self._server} is not Redis")
        return RedisUnavailable(f"{where} cannot be reached: {str(error) or 'connection lost'}")


def _beneath(error: BaseException) -> BaseException | None:
    return error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


class _Session:
    """The task that serves a connection."""

    def __init__(self, connection: BaseConnection) -> None:
        self.connection = connection
        self.scope = anyio.CancelScope()
        self.opened = anyio.Event()
        self.error: Exception | None = None

    def started(self, value: None = None) -> None:
        self.opened.set()

    async def run(self) -> None:
        # Not through TaskGroup.start: coredis turns a cancelled handshake into an error, which
        # would then fail the whole group.
        with self.scope:
            try:
                await self.connection.run(task_status=self)
            except Exception as error:
                self.error = error
        self.opened.set()


@asynccontextmanager
async def client_of(server: Login, timeout: float) -> AsyncIterator[Client]:
    """A client that connects when it is first called, and disconnects when the block ends."""
    failure: Exception | None = None
    async with anyio.create_task_group() as tasks:
        try:
            yield Client(server, timeout, tasks)
        except Exception as error:
            failure = error  # raised outside, so that it is not wrapped in a group
        tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure
