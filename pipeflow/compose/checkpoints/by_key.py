"""The stage of a checkpoint that keeps the key of each finished record."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Final

from ...core.io import IO
from ...core.receipts import Receipt
from ...declare import builtin
from ...flow import Flow
from ...graph.steps import Select
from ..calls.failures import CheckpointReceipt
from ..keys import check_key_function
from .checkpoint import CheckpointFile
from .forms import stored_key
from .storage import Database

KEYS: Final = "the keys of finished records"
MAX_UNSAVED: Final = 100_000  # keys


def skipping_keys(path: str, key: Callable[[Any], object]) -> Flow[Any, Any]:
    check_key_function(key)
    return _by_key(CheckpointFile(path, KEYS), key)


@builtin("checkpoint", needs=lambda file, _: [file], resumes=lambda *_: None, in_specs=False)
def _by_key(file: CheckpointFile, key_of: Callable[[Any], object]) -> Select[Any]:
    def opened(io: IO[Any, Any]) -> nullcontext[Callable[[Any], object]]:
        checkpoint = file.open(io)
        assert isinstance(checkpoint.store, Database)
        has_keys, is_finished = checkpoint.store.has_keys, checkpoint.store.has
        finished, tally = checkpoint.finished_keys, checkpoint.tally

        def settled(receipt: Receipt) -> None:
            if receipt.error is None:
                finished.append(receipt.tag)

        def admit(record: Any) -> object:
            key = key_of(record)
            if not (type(key) is str and key.isascii() and key.isprintable()):
                key = stored_key(key)
            if (has_keys and checkpoint.is_saving) or len(finished) > MAX_UNSAVED:
                return admit_later(key)
            if has_keys and is_finished(key):
                tally.skipped += 1
                return None
            return CheckpointReceipt(settled, key)

        async def admit_later(key: str | int) -> Receipt | None:
            await checkpoint.wait_for_store(io, MAX_UNSAVED)
            tally.skipped += (is_skipped := is_finished(key))
            return None if is_skipped else CheckpointReceipt(settled, key)

        return nullcontext(admit)

    return Select(bool, awaits=True, open=opened, gives_receipts=True)
