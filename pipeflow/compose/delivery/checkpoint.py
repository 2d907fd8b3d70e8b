"""`checkpoint=`: a durable count of the leading records that are finished, which a new run skips.

The file is one line of JSON, always padded to the same length, so that a save is one write within
one disk sector. In format 1, `records` is the count, and `crc32` is that of those records, each
followed by a newline. An empty file counts none.
"""

import fcntl
import json
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final
from zlib import crc32

import anyio
from anyio import to_thread

from ...core.io import IO
from ...core.receipts import Receipt
from ...core.run import Run
from ...declare import builtin
from ...disk import sync_directory, sync_file
from ...errors import SpecError, StageError, Unfinished
from ...flow import Flow, call_of
from ...graph.graph import Block, Element, Graph, Node, Pipeline, Port, Use
from ...graph.steps import Select
from ..calls.equipment import Provision, prepare
from ..enclosing import calls_in

FORMAT: Final = 1
SAVE_SECONDS: Final = 0.1
MAX_GROUP: Final = 100  # records that share a receipt
_KIND: Final = "pipeflow checkpoint"
_LENGTH: Final = 128
_SWEEP: Final = 1024  # receipts, at least, between looks for those that can be forgotten

Mark = tuple[int, int]  # a count of leading records, and their CRC


@dataclass(frozen=True, eq=False)
class CheckpointSettings:
    path: str
    checks_objects: bool = False  # records that are not text have the same `repr` in every run

    def needs(self) -> list[Any]:
        return [self._prepare]

    async def _prepare(self, run: Run, graph: Graph) -> None:
        own = [node for node in graph.nodes if any(each is self for each in node.call.args)]
        if len(own) != 1:
            raise SpecError(_NOT_OUTERMOST)
        _check_resumable(graph, own[0])
        await prepare(self, Checkpoint(run, self.path))


_NOT_OUTERMOST: Final = "a source with a checkpoint must be used once, in the outermost flow"


def _check_resumable(graph: Graph, start: Node) -> None:
    after = [start]
    for node in after:
        after += [e.node for e in node.outputs if isinstance(e, Port) and e.node not in after]
    for node in graph.nodes:
        if node.keeps_receipts and (node in after or start in _line_from(node)):
            cure = '; to write a file, use ">>"' * node.call.declaration.effects
            raise _cannot_resume(node.name, f"it keeps every record until end of file{cure}")
    for call in calls_in(after):
        if call.is_positional:
            raise _cannot_resume(call.name, "what it does depends on the records before")
        needs = call.declaration.needs
        for need in needs(*call.args, **call.kwargs) if needs else ():
            if isinstance(need, Flow) and need.graph.keeps_receipts:
                reason = 'its errors flow keeps every record until end of file; use ">>"'
                raise _cannot_resume(call.name, reason)


def _cannot_resume(stage: str, reason: str) -> SpecError:
    return SpecError(f'"{stage}" cannot resume from a checkpoint: {reason}')


def _line_from(node: Node) -> Iterator[Node]:
    """`node` and the stages behind it, as far as each has one way in and one way out."""
    while not (any(node.inputs[1:]) or any(node.outputs[1:])):
        yield node
        if not isinstance(end := node.outputs[0], Port):
            return
        node = end.node


class Checkpoint(Provision):
    """The file, which is saved in the background and once more when the last stage has ended."""

    def __init__(self, run: Run, path: str) -> None:
        super().__init__(run, "checkpoint")
        self.path = path
        self.saved: Mark = 0, 0
        self.reached: Mark = 0, 0  # just past the latest group of records
        self.skipped_lines = 0  # of the latest file, so that a parser can number the rest
        self.skipped_file: str | None = None
        self.before_saving: Callable[[], object] = lambda: None
        self._receipts: deque[Receipt] = deque()  # each tagged with the mark before its records
        self._sweep_at = _SWEEP
        self._descriptor: int | None = None
        self._closing, self._closed = anyio.Event(), anyio.Event()

    async def open_first(self) -> None:
        self._descriptor, self.saved = _opened(self.path)
        self.reached = self.saved
        self.loop.spawn(
            partial(self._keep_saving, self._descriptor), self.name, self.run.context.copy()
        )

    async def close_all(self, error: BaseException | None, *, hurried: bool) -> None:
        self._closing.set()
        if self._descriptor is not None:
            await self._closed.wait()

    def follow(self, receipt: Receipt) -> None:
        """Now and then, forget those that have succeeded, and all behind one that has failed."""
        receipts = self._receipts
        receipts.append(receipt)
        if len(receipts) < self._sweep_at:
            return
        kept = [each for each in receipts if not each.settled or each.error is not None]
        receipts.clear()
        for each in kept:
            receipts.append(each)
            if each.error is not None:
                break
        self._sweep_at = 2 * len(receipts) + _SWEEP

    async def _keep_saving(self, descriptor: int) -> None:
        limiter = anyio.CapacityLimiter(1)  # so as never to queue behind the application's threads
        try:
            while True:
                with anyio.move_on_after(SAVE_SECONDS):
                    await self._closing.wait()
                self.before_saving()
                is_last, receipts = self._closing.is_set(), self._receipts
                while receipts and receipts[0].settled and receipts[0].error is None:
                    receipts.popleft()
                mark = receipts[0].tag if receipts else self.reached
                if mark != self.saved:
                    await to_thread.run_sync(_save, descriptor, mark, limiter=limiter)
                    self.saved = mark
                if is_last:
                    return
        except OSError as error:
            self.run.root.fail(StageError(self.name, error))
        finally:
            os.close(descriptor)
            self._closed.set()


def _opened(path: str) -> tuple[int, Mark]:
    """The file, locked, and what it says. Raises `SpecError`."""
    descriptor = None
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if data := os.pread(descriptor, 64 * _LENGTH, 0):
            return descriptor, _parsed(data)
        sync_directory(Path(path).resolve().parent)
        return descriptor, (0, 0)
    except (OSError, ValueError) as error:
        if descriptor is not None:
            os.close(descriptor)
        reason = getattr(error, "strerror", error)
        reason = "another run has it" if isinstance(error, BlockingIOError) else reason
        raise SpecError(f'cannot use the checkpoint "{path}": {reason}') from error


def _parsed(data: bytes) -> Mark:
    try:
        stored = json.loads(data)
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("kind") != _KIND:
        raise ValueError("it is some other kind of file, or is damaged")
    if stored.get("format") != FORMAT:
        raise ValueError(f"it has format {stored.get('format')}, which needs a newer pipeflow")
    count, crc = stored.get("records"), stored.get("crc32")
    if type(count) is not int or type(crc) is not int or count < 0:
        raise ValueError("it is damaged")
    return count, crc


def _save(descriptor: int, mark: Mark) -> None:
    text = json.dumps({"kind": _KIND, "format": FORMAT, "records": mark[0], "crc32": mark[1]})
    os.pwrite(descriptor, f"{text:{_LENGTH - 1}}\n".encode(), 0)
    os.ftruncate(descriptor, _LENGTH)  # an editor may have made it longer
    sync_file(descriptor)


class _Counter:
    """Skips the records that are counted as finished, and gives each later one a receipt.

    A receipt costs more than many a stage, so in a long run a group of neighbours shares one.
    """

    def __init__(self, io: IO[Any, Any], checkpoint: Checkpoint, checks_objects: bool) -> None:
        self._io, self._checkpoint, self._checks_objects = io, checkpoint, checks_objects
        self._hand = io._stage.get_hand()
        self._finished = checkpoint.saved
        self._count = self._crc = 0  # of the records before the group
        self._group: list[Any] = []
        self._room = 0  # for more records in the group
        self._receipt: Receipt | None = None  # the group's, unless it is skipped

    def admit(self, record: Any) -> bool:
        if not self._room:
            self._begin_group()
        self._room -= 1
        kind = type(record)
        self._group.append(record if kind is bytes or kind is str else self._as_text(record))
        if (receipt := self._receipt) is None:
            checkpoint = self._checkpoint
            if kind is not str and isinstance(record, str) and hasattr(record, "file"):
                checkpoint.skipped_lines, checkpoint.skipped_file = 0, record.file
            checkpoint.skipped_lines += 1
            return False
        receipt._count += 1
        self._hand.primary = receipt
        return True

    def _as_text(self, record: object) -> str | bytes:
        if isinstance(record, bytes | bytearray):
            return bytes(record)
        return record if isinstance(record, str) else repr(record) if self._checks_objects else ""

    def _begin_group(self) -> None:
        self.end_group()
        ahead = self._count - self._finished[0]
        if ahead < 0:
            self._room = min(-ahead, MAX_GROUP)
            return
        if not ahead:
            self.check_input()
        self._room = min(1 + ahead // 1000, MAX_GROUP)
        self._receipt = Receipt(None, (self._count, self._crc))
        self._checkpoint.follow(self._receipt)

    def end_group(self) -> None:
        if self._group:
            self._count += len(self._group)
            self._crc = crc32(_as_lines(self._group), self._crc)
        receipt, self._receipt, self._group, self._room = self._receipt, None, [], 0
        if receipt is not None:
            self._checkpoint.reached = self._count, self._crc
            receipt.let_go()

    def check_input(self) -> None:
        """Every record that was to be skipped has been, or there are no more."""
        count, crc = self._finished
        if self._count < count:
            reason = f"it has {self._count:,} records, and {count:,} were finished"
        elif self._count == count and self._crc != crc:
            reason = f"its first {count:,} records have changed"
        else:
            return
        path = self._checkpoint.path
        refusal = f'the input is not the one that the checkpoint "{path}" counted: {reason}'
        self._io.subpipeline.fail(SpecError(f"{refusal}. To start again, remove the checkpoint"))
        raise Unfinished(refusal)


def _as_lines(records: list[Any]) -> bytes:
    try:
        if isinstance(records[0], bytes):
            return b"\n".join(records) + b"\n"
        return ("\n".join(records) + "\n").encode(errors="surrogatepass")
    except TypeError:
        return b"".join(_as_lines([record]) for record in records)


@builtin("checkpoint", needs=CheckpointSettings.needs, in_specs=False)
def checkpointed(settings: CheckpointSettings) -> Select[Any]:
    @asynccontextmanager
    async def opened(io: IO[Any, Any]) -> AsyncIterator[Callable[[Any], bool]]:
        checkpoint: Checkpoint | None = io.subpipeline.run.shared.get(settings)
        if checkpoint is None:
            raise SpecError(_NOT_OUTERMOST)
        counter = _Counter(io, checkpoint, settings.checks_objects)
        checkpoint.before_saving = counter.end_group
        try:
            yield counter.admit
        finally:
            counter.end_group()
        if not (io.input_cut or io._stage.life.finishing):
            counter.check_input()

    return Select(bool, open=opened, gives_receipts=True)


def with_checkpoint(flow: Flow[Any, Any], path: str, reader: Node) -> Flow[Any, Any]:
    """`flow`, with a checkpoint behind the stage that reads its lines.

    If stages such as `fromcsv` must see the whole input, and only compute, it goes behind those.
    """
    place = reader
    for node in _line_from(place):
        if node.call.declaration.effects or not node.call.declaration.in_specs:
            break
        if node.call.is_positional:
            place = node
    added = Use(call_of(checkpointed(CheckpointSettings(path, checks_objects=True))))

    def inserted(pipeline: Pipeline) -> Iterator[Element]:
        for element in pipeline:
            if isinstance(element, Block):
                element = Block(tuple(tuple(inserted(each)) for each in element.pipelines))
            yield element
            if element is place.use:
                yield added

    return Flow(tuple(tuple(inserted(pipeline)) for pipeline in flow.pipelines), flow.stages)
