"""`max_failures`: the records of a stage that have failed in a row, in all of its processes."""

from ...core.engine import Engine
from ...core.receipts import Receipt
from ...errors import Unfinished
from .equipment import Equipment
from .failures import CheckpointReceipt


class Streak(Equipment):
    """It keeps a checkpoint from counting those records until it is known that the job goes on."""

    def __init__(self, run: Engine, name: str) -> None:
        super().__init__(run, name)
        self.length = 0
        self._receipts: list[Receipt] = []

    def add(self, receipts: list[Receipt]) -> None:
        self.length += 1
        for receipt in receipts:
            if isinstance(receipt, CheckpointReceipt):
                receipt.share()
                self._receipts.append(receipt)

    def end(self, error: BaseException | None = None) -> None:
        receipts, self._receipts, self.length = self._receipts, [], 0
        for receipt in receipts:
            receipt.finish() if error is None else receipt.abandon(error)

    async def close_all(self, error: BaseException | None, *, hurried: bool) -> None:
        is_stopped = self.run.stopping  # perhaps by someone who has seen the outage
        self.end(error or (Unfinished("the run was stopped") if is_stopped else None))
