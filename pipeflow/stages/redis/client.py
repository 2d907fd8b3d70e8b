"""One connection to Redis, made again when it is lost.

It is no library's client: a stage must know when a reply was lost, and must never have a command
sent twice behind its back.
"""

import select
import ssl
from typing import Any, Final

import anyio
import anyio.to_thread
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.tls import TLSStream

from ...extend import Login
from .protocol import INCOMPLETE, Argument, NotRedis, Refusal, Reply, pack
from .server import RedisError, RedisUnavailable, database_of

_PASSING: Final = (
    *("BUSY", "LOADING", "MASTERDOWN", "MISCONF", "NOGROUP"),
    *("NOREPLICAS", "OOM", "READONLY", "TRYAGAIN", "UNBLOCKED"),
)
_OF_A_CLUSTER: Final = "ASK", "CLUSTERDOWN", "CROSSSLOT", "MOVED"
_READ_BYTES: Final = 1 << 18


class Client:
    """For one task, one command at a time. It connects when it is first called."""

    def __init__(self, server: Login, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._stream: ByteStream | None = None

    async def call(self, command: bytes, *arguments: Argument, blocks_for: float = 0) -> Any:
        """Connect if need be, send the command once, and return its reply.

        Raises `RedisError`. After `RedisUnavailable`, the command may or may not have run.
        """
        failure: RedisError = RedisUnavailable(
            f"Redis at {self._server} did not answer in {self._timeout:g} seconds"
        )
        try:
            with anyio.move_on_after(self._timeout + blocks_for):
                return await _ask(await self._connection(), *command.split(), *arguments)
        except RedisError:
            raise
        except Exception as error:
            failure = self._explain(error)
        except BaseException:
            await self.aclose()  # or a blocked read would go on taking entries for nobody
            raise
        if failure.code != "NOGROUP":
            await self.aclose()  # after a failover, the name may lead to another server
        # Unchained: the frames beneath may hold the password.
        raise failure

    async def aclose(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await anyio.aclose_forcefully(stream)

    async def _connection(self) -> ByteStream:
        if self._stream is not None and not _has_hung_up(self._stream):
            return self._stream
        await self.aclose()
        server = self._server
        context = await anyio.to_thread.run_sync(server.load_tls)
        password = await anyio.to_thread.run_sync(server.read_password)
        if server.host:
            self._stream = await anyio.connect_tcp(server.host, server.port)
        else:
            self._stream = await anyio.connect_unix(server.path)
        if context is not None:
            self._stream = await TLSStream.wrap(
                self._stream, hostname=server.host, ssl_context=context, standard_compatible=False
            )
        login = ("AUTH", server.user or "default", password or "")
        await _ask(self._stream, "HELLO", 3, *(login if server.user or password else ()))
        if database := int(database_of(server)):
            await _ask(self._stream, "SELECT", database)
        return self._stream

    def _explain(self, error: BaseException) -> RedisError:
        where = f"Redis at {self._server}"
        if isinstance(error, Refusal):
            # A server that does not know a command quotes its arguments.
            reply = str(error).partition(", with args")[0].partition(" script: ")[0]
            reply = reply.removeprefix("ERR ")
            code = reply.partition(" ")[0]
            if code in _OF_A_CLUSTER:
                return RedisError(f"{where} is in cluster mode, which is not supported", code)
            is_gone = reply.endswith("no such key")  # a stream, which joining makes again
            code = "NOGROUP" if is_gone else code
            is_passing = code in _PASSING or reply.startswith("max number of clients")
            kind = RedisUnavailable if is_passing else RedisError
            return kind(f"{where} answered: {reply}", code)
        if isinstance(error, NotRedis):
            return RedisError(f"what answers at {self._server} is not Redis")
        while not isinstance(error, ssl.SSLError) and (under := _beneath(error)):
            error = under
        if isinstance(error, ssl.SSLCertVerificationError):
            return RedisError(f"{where} is not trusted: {error.verify_message}")
        return RedisUnavailable(f"{where} cannot be reached: {str(error) or 'connection lost'}")


async def _ask(stream: ByteStream, *words: Argument) -> Any:
    await stream.send(pack(words))
    reply = Reply()
    while (value := reply.feed(await stream.receive(_READ_BYTES))) is INCOMPLETE:
        pass
    return value


def _has_hung_up(stream: ByteStream) -> bool:
    """Redis says nothing unasked, so all that an idle connection can have to read is its end."""
    try:
        watcher = select.poll()
        watcher.register(stream.extra(SocketAttribute.raw_socket).fileno(), select.POLLIN)
    except (OSError, ValueError):  # the event loop has closed it
        return True
    return bool(watcher.poll(0))


def _beneath(error: BaseException) -> BaseException | None:
    return error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
