"""A broker's source at work. Three parts share a `Ledger`:

- the stage itself deals messages to the pipeline, and learns what becomes of each;
- the `Supplier` fetches them;
- the keeper acknowledges, dead-letters, releases and renews.
"""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from sys import maxsize
from time import monotonic
from typing import Any, Final

import anyio

from ...core.io import IO
from ...core.receipts import Receipt
from ...core.waiting import Bell
from ...core.window import Window
from ...errors import EndOfFile, Unfinished
from ...graph.graph import Node
from ...graph.steps import Place, Placed, Work
from ..helper import Helper, Nudge
from .ledger import ACCUSED_SECONDS, Ledger
from .metrics import GAUGES, LAG, TOTALS, Series
from .neighbours import finishes_before_consuming, keeps_everything, require_reader
from .policy import BrokerError, BrokerUnavailable, Delivery, Reconnection
from .subscription import Id, Subscription, Unreadable
from .supply import Supplier

GATHERING_SECONDS: Final = 0.005  # a request costs as much as a dozen messages do
LAG_SECONDS: Final = 2.0
_FEW: Final = 4
_PAGE: Final = 1000  # messages in one request


def consume(subscribe: Callable[[], Subscription], delivery: Delivery) -> Work[Any, Any]:
    """The work of a source that reads a broker, and acknowledges each message when it is finished.

    Declare the stage with `inputs=0` and `acknowledges=True`.
    """

    async def run(place: Place, io: IO[Any, Any]) -> None:
        subscription = subscribe()
        require_reader(place.node, subscription.words.many)
        await _Consumer(io, place.node, subscription, delivery).run()

    return Placed(lambda place: partial(run, place))


class _Consumer:
    def __init__(
        self, io: IO[Any, Any], node: Node, subscription: Subscription, delivery: Delivery
    ) -> None:
        self._io = io
        self._name = node.call.declaration.name
        self._subscription = subscription
        self._delivery = delivery
        self._ledger = ledger = Ledger(subscription, delivery.retry)
        self._health = ledger.health
        size = maxsize if keeps_everything(node) else delivery.window
        self._window = Window(io, size, self._on_settled)
        self._arrived = Bell()
        self._owed = Nudge()
        self._supplier = Supplier(subscription, delivery, ledger, self._arrived.ring, self._owed)
        self._caught_up = Bell()
        self._keeper_due = 0.0
        self._drained = False
        self._needs_receipts = not finishes_before_consuming(node)
        self._lag: dict[str, int] = {}
        self._failures_counted = 0
        self._labels = self._name, subscription.source, subscription.group
        subscription.consumer = self

    async def run(self) -> None:
        io = self._io
        Helper(io, f"{self._name} client", self._serve)
        try:
            await self._deal()
        except EndOfFile:
            pass
        if self._delivery.once and io.stopping:
            io.mark_cut()
        self._stop_fetching()
        io.sever_output()
        await self._window.drain()
        self._drained = True
        self._owed.give()

    def _stop_fetching(self) -> None:
        self._supplier.scope.cancel()
        self._ledger.release_unstarted()
        self._owed.give()

    # For the subscription

    def adopt(self, id: Id, attempts: int) -> None:
        self._ledger.adopt(id, attempts)
        if self._ledger.burials:
            self._owed.give()

    def give_up(self, ids: Iterable[Id]) -> None:
        self._ledger.give_up(ids)
        self._owed.give()

    # The stage

    async def _deal(self) -> None:
        io, ledger, supplier = self._io, self._ledger, self._supplier
        while not io.stopping:
            if not ledger.fetched:
                if supplier.exhausted:
                    return
                supplier.ask()
                await io.wait(self._arrived)
                continue
            count, began = len(ledger.fetched), monotonic()  # uvloop's clock stops within a turn
            ledger.begin_dealing()
            if supplier.ahead > 1:  # else the work is slow, and the next message is anyone's
                supplier.ask()
            await self._deal_block()
            supplier.pace(count, monotonic() - began)

    async def _deal_block(self) -> None:
        io, window, decode = self._io, self._window, self._delivery.decode
        ledger, health, envelope = self._ledger, self._health, self._subscription.envelope
        needs_receipts, finished, owed = self._needs_receipts, ledger.finished, self._owed
        for id, value in ledger.dealing:
            try:
                record = self._subscription.no_value() if value is None else decode(value)
                if envelope is not None:
                    record = envelope(id, record)
            except Exception as error:
                self._fail(id, health.turn, _unreadable(error))
                continue
            turn = health.turn = health.turn + 1
            receipt = None
            try:
                if needs_receipts:
                    receipt = await window.receipt((id, turn))
                    await io.output(record, receipt=receipt)
                else:
                    await io.output(record)
                    finished.append(id)
                    health.last_success = turn
                    if not owed.given:
                        owed.give()
            except BaseException:
                if receipt is None:
                    cause = None if needs_receipts else io.subpipeline.error
                    self._fail(id, turn, cause or Unfinished("the pipeline ended"))
                raise
            if ledger.failed:
                self._judge()
            if monotonic() > self._keeper_due:
                await self._let_keeper_in()
            if io.stopping:
                return

    async def _let_keeper_in(self) -> None:
        """A request takes several turns of the event loop, and stages that block allow it few."""
        seconds = self._subscription.fetch_seconds
        self._owed.give()
        await self._io.wait(self._caught_up, seconds / 2)
        self._keeper_due = monotonic() + seconds

    def _on_settled(self, receipt: Receipt) -> None:
        id, turn = receipt.tag
        if receipt.error is not None:
            self._fail(id, turn, receipt.error)
            return
        self._ledger.finished.append(id)
        if turn > self._health.last_success:
            self._health.last_success = turn
        if not self._owed.given:
            self._owed.give()

    def _fail(self, id: Id, turn: int, error: BaseException) -> None:
        self._ledger.failed.append((id, turn, error))
        self._owed.give()

    def _judge(self) -> None:
        io = self._io
        ending = io.stopping or io.subpipeline.cancelled or not io.connected()
        self._ledger.judge(monotonic(), len(self._window), ending=ending)

    # The keeper

    async def _serve(self) -> None:
        GAUGES.add(self._gauges)
        try:
            async with self._subscription.running(), anyio.create_task_group() as tasks:
                tasks.start_soon(self._supplier.run)
                await self._keep()
        finally:
            GAUGES.discard(self._gauges)
            # Even after an error, what was finished must not be done again.
            self._stop_fetching()
            await self._leave()

    async def _keep(self) -> None:
        subscription, ledger = self._subscription, self._ledger
        reconnection = Reconnection(
            subscription.words.broker, subscription.log, self._delivery.timeout
        )
        renewal, measuring = monotonic() + subscription.renew_seconds, 0.0
        while True:
            self._judge()
            busy, drained, began = len(ledger.finished) > _FEW, self._drained, monotonic()
            try:
                if began >= renewal:
                    await subscription.renew(lambda: list(ledger.held.keys() - ledger.finished))
                    renewal = began + subscription.renew_seconds
                await self._pay()
                if drained:
                    await subscription.flush()
            except BrokerUnavailable as error:
                try:
                    await reconnection.back_off(error, began, patient=not self._drained)
                except BrokerUnavailable:
                    return
                continue
            finally:
                self._supplier.changed.give()
            reconnection.all_is_well()
            if drained:
                return
            if monotonic() < renewal:
                self._keeper_due = monotonic() + subscription.fetch_seconds
                self._caught_up.ring()
            if began >= measuring and self._supplier.joined:
                await self._measure_lag()
                measuring = began + LAG_SECONDS
            if busy:
                await anyio.sleep(GATHERING_SECONDS)
            longest = ACCUSED_SECONDS / 4 if ledger.accused else LAG_SECONDS
            await self._owed.wait(min(renewal - monotonic(), longest))

    async def _pay(self) -> None:
        """Tell the broker what is owed now. What falls due meanwhile waits for the next round."""
        subscription, ledger = self._subscription, self._ledger
        self._count("source_failures_total", ledger.failures - self._failures_counted)
        self._failures_counted = ledger.failures
        if finished := ledger.finished.copy():
            await subscription.acknowledge(finished)
            del ledger.finished[: len(finished)]
            ledger.forget(finished)
        self._count("source_acknowledged_total", len(finished))
        await self._pay_in_pages(ledger.releases, lambda page: subscription.release(dict(page)))
        buried = await self._pay_in_pages(ledger.burials, subscription.bury)
        self._count("source_dead_letters_total", buried)

    async def _pay_in_pages(
        self, owed: list[Any], pay: Callable[[list[Any]], Awaitable[None]]
    ) -> int:
        paid = 0
        for _ in range(0, len(owed), _PAGE):
            page = owed[:_PAGE]
            await pay(page)
            del owed[: len(page)]
            self._ledger.forget([row[0] for row in page])
            paid += len(page)
        return paid

    async def _leave(self) -> None:
        """Settle up, and let the other consumers have the rest at once."""
        subscription, ledger = self._subscription, self._ledger
        try:
            with anyio.move_on_after(subscription.leaving_seconds, shield=True):
                async with subscription.leaving():
                    ledger.release_all(monotonic())
                    await self._pay()
        except BrokerError:
            pass  # whatever it did not hear of, it will deliver again
        if unconfirmed := len(ledger.finished) + subscription.unconfirmed():
            many = subscription.words.many
            event = f"finished {many} could not be acknowledged, and will be handled again"
            subscription.warn(event, **{many: unconfirmed})

    # Metrics

    async def _measure_lag(self) -> None:
        try:
            self._lag = await self._subscription.lag()
        except BrokerError:
            self._lag = {}  # left out, so that it is not taken for none

    def _count(self, metric: str, more: int) -> None:
        TOTALS[metric, *self._labels] += more

    def _gauges(self) -> dict[Series, int]:
        return {
            ("source_held_messages", *self._labels): len(self._ledger.held),
            ("source_paused", *self._labels): int(self._health.outage is not None),
            **{(LAG, *self._labels, part): n for part, n in self._lag.items()},
        }


def _unreadable(error: Exception) -> Unreadable:
    if isinstance(error, Unreadable):
        return error
    return Unreadable(f"the message cannot be decoded: {type(error).__name__}: {error}")
