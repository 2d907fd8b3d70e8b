"""`lookup`: details against a table of masters."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeVar, get_args

from ...extend import (
    IO,
    NO_HOLD,
    EndOfFile,
    Hold,
    Place,
    Placed,
    Primed,
    Scanner,
    SpecError,
    Traffic,
    Work,
    builtin,
)
from ...extend.operands import (
    RECORD,
    Code,
    KeyFunction,
    KeyLike,
    as_sort_keys,
    match_key,
    order_key,
    read_comparison,
)
from ..text.two_outputs import Outputs
from .matching import read_roles, read_two_keys
from .routing import listening

T = TypeVar("T")

Written = Literal[
    "detail master",
    "detail",
    "master",
    "master detail",
    "allmaster",
    "detail allmaster",
    "allmaster detail",
]


def _operands(scanner: Scanner) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while True:  # the options come in any order
        start = scanner.position
        found |= {name: value for name, value in read_comparison(scanner).items() if value}
        if option := scanner.keyword("COUNT", "AUTOADD"):
            found[option] = (option == "autoadd" and scanner.keyword("BEFORE")) or True
        if scanner.position == start:
            break
    found |= read_two_keys(scanner, "key", "master_key")
    found["write"] = read_roles(scanner, "MASTERs", "ALLMASTERs") or "detail master"
    return found | {"pairwise": bool(scanner.keyword("PAIRWISE"))}


@builtin("LOOKUP", inputs=4, outputs=3, operands=_operands, traffic=Traffic("lookup"))
def lookup(
    key: KeyLike | None = None,
    master_key: KeyLike | None = None,
    *,
    write: Written = "detail master",
    pairwise: bool = False,
    count: bool = False,
    autoadd: bool | Literal["before"] = False,
    pad: str | None = None,
    anycase: bool = False,
) -> Placed[T, T]:
    """Look up the details on input 0 among the masters on input 1. Nothing need be sorted.

    All masters are read first, and the first of each key is kept; with ALLMASTER, every one. The
    first range is the detail's key; the second is the master's, if that differs.

    For each match, output 0 gets what the keywords name, in their order. PAIRWISE repeats the
    detail with each master. Output 1 gets the details that match nothing. AUTOADD makes such a
    detail a master; with BEFORE it does so first, so that the detail matches itself.

    At the end, output 2 gets the masters that were never matched, in the order of their keys. With
    COUNT it gets all of them, behind their number of matches in 10 columns. While the details are
    read, a record on input 2 becomes a master, and one on input 3 deletes the masters of its key.

    Syntax:
        LOOKUP [COUNT] [padding] [case] [AUTOADD [BEFORE]] [irange [irange]]
               [{DETAIL MASTER, DETAIL, MASTER, MASTER DETAIL}]
        LOOKUP ... {ALLMASTER, DETAIL ALLMASTER [PAIRWISE], ALLMASTER DETAIL [PAIRWISE]}

    Example:
        (endchar ?) literal b1 c1| split | l: lookup 1 ? literal a:ant b:bee| split | l:
        => b1
        => b:bee
    """
    if write not in get_args(Written):
        raise ValueError(f"write must be one of {', '.join(map(repr, get_args(Written)))}")
    if pairwise and write not in ("detail allmaster", "allmaster detail"):
        raise ValueError("PAIRWISE needs both DETAIL and ALLMASTER")
    if autoadd not in (False, True, "before"):
        raise ValueError(f'autoadd must be True, False or "before", not {autoadd!r}')
    of_detail, of_master = (
        match_key(by, pad=pad, anycase=anycase) for by in (key, master_key or key)
    )

    def choose(place: Place) -> Work[T, T]:
        if place.streams < 2 and not autoadd:
            raise SpecError(
                'lookup: the masters come on input 1. Label the stage ("l: lookup") and end '
                'another pipeline with "l:"'
            )
        work = _Lookup(of_detail, of_master, write, pairwise, count, autoadd, pad, anycase)
        is_simple = place.inputs[1:] == (True,) and not (place.outputs[1] or autoadd)
        return Primed(work.matches(), work.read_masters, work.run) if is_simple else work.run

    return Placed(choose)


# What is written for a detail and its masters: by the keywords, and whether they say PAIRWISE.
_ARRANGEMENTS: Final = {
    ("detail", False): "({detail},)",
    ("master", False): "(*{masters},)",
    ("detail master", False): "({detail}, *{masters})",
    ("master detail", False): "(*{masters}, {detail})",
    ("detail master", True): "{paired}({detail}, {masters}, True)",
    ("master detail", True): "{paired}({detail}, {masters}, False)",
}


def _paired(detail: Any, masters: Sequence[Any], detail_first: bool) -> list[Any]:
    return [r for m in masters for r in ((detail, m) if detail_first else (m, detail))]


@dataclass
class _Lookup:
    of_detail: KeyFunction
    of_master: KeyFunction
    write: Written
    pairwise: bool
    count: bool
    autoadd: bool | str
    pad: str | None
    anycase: bool
    _table: dict[Any, Any] = field(default_factory=dict)  # the masters of each key
    _holds: dict[Any, dict[int, Hold]] = field(default_factory=dict)  # by key and place among those
    _matches: Counter[Any] = field(default_factory=Counter)

    async def read_masters(self, io: IO[Any, Any]) -> None:
        self._io = io
        self._outputs = Outputs(io, 3)
        self._keeps_all = "allmaster" in self.write
        # A master is finished once it is in the table, unless it may yet be written.
        self._writes_masters = self.write != "detail" or self._outputs.wired[2]
        if io.streams > 1:
            add, of_master = self._add, self.of_master
            async for master in io.records(1):
                add(of_master(master), master, 1)

    def matches(self) -> Callable[[Any], Sequence[Any]]:
        """What output 0 gets for a detail, where there are no receipts to carry."""
        code = Code()
        found = f"({(masters := code.variable())} := {code.constant(self._table.get)}"
        key = code.call(self.of_detail)
        return code.function(f"{self._arranged(code, RECORD, masters)} if {found}({key})) else ()")

    def _arranged(self, code: Code, detail: str, masters: str) -> str:
        form = _ARRANGEMENTS[self.write.replace("allmaster", "master"), self.pairwise]
        return form.format(detail=detail, masters=masters, paired=code.constant(_paired))

    async def run(self, io: IO[Any, Any]) -> None:
        await self.read_masters(io)
        with (
            listening(io, 2, "lookup (adding)", lambda new: self._add(self.of_master(new), new)),
            listening(io, 3, "lookup (deleting)", self._delete),
        ):
            await self._match_details()
        if self._outputs.wired[2]:
            io.sever_output(0)
            io.sever_output(1)
            await self._report()

    def _add(self, key: Any, master: Any, stream: int | None = None) -> None:
        """`stream`: where it came from, if this stage has it in hand."""
        masters = self._table.get(key)
        if masters is None:
            # A tuple of text is nothing to the garbage collector, and the table may be large.
            masters = self._table[key] = [master] if self._keeps_all else (master,)
        elif self._keeps_all:
            masters.append(master)
        else:
            return
        if stream is not None and self._writes_masters:
            if (hold := self._io.hold(stream)) is not NO_HOLD:
                self._holds.setdefault(key, {})[len(masters) - 1] = hold
        elif stream == 1:
            self._io.delivered()

    def _delete(self, record: Any) -> None:
        self._table.pop(key := self.of_master(record), None)
        self._matches.pop(key, None)
        for hold in self._holds.pop(key, {}).values():
            hold.release()

    def _with_holds(self, key: Any) -> list[tuple[Any, Hold]]:
        holds = self._holds.get(key, {})
        return [(master, holds.get(at, NO_HOLD)) for at, master in enumerate(self._table[key])]

    async def _match_details(self) -> None:
        io, find, of_detail = self._io, self._table.get, self.of_detail
        wants_matches, wants_misses, wants_report = self._outputs.wired
        code = Code()
        arrange = code.function(self._arranged(code, "{record}[0]", "{record}[1]"))
        async for detail in io:
            masters = find(key := of_detail(detail))
            if masters is None and self.autoadd:
                self._add(key, detail, 0)
                masters = find(key) if self.autoadd == "before" else None
            if masters is not None and wants_report:
                self._matches[key] += 1
            try:
                if masters is None:
                    if wants_misses:
                        await io.output(detail, 1, io.hold(0) if self._holds else None)
                elif wants_matches and not self._holds:
                    for record in arrange((detail, masters)):
                        await io.output(record)
                elif wants_matches:
                    for record, hold in arrange(((detail, NO_HOLD), self._with_holds(key))):
                        # A master is the answer to this detail, so it carries the receipts of both.
                        holds = (io.hold(0), hold.lend()) if hold else io.hold(0)
                        await io.output(record, holds=holds)
            except EndOfFile:
                if not any(map(io.connected, range(3))):
                    raise
                wants_matches, wants_misses = io.connected(0), io.connected(1)

    async def _report(self) -> None:
        keys = [key for key in self._table if self.count or key not in self._matches]
        # The keys are upper-cased already, if they need to be.
        padded = self.pad and (self.pad.upper()[0] if self.anycase else self.pad)
        in_order = order_key(as_sort_keys(None, pad=padded))
        keys.sort(
            key=lambda key: tuple(map(in_order, key)) if type(key) is tuple else in_order(key)
        )
        for key in keys:
            for master, hold in self._with_holds(key):
                record = f"{self._matches[key]:10}{master}" if self.count else master
                await self._io.output(record, 2, holds=hold)
