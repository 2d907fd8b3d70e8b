"""A diagram as a picture, left to right, for notebooks and the demo's page."""

from collections import defaultdict
from html import escape
from itertools import count
from typing import Final

from .._words import clip
from .diagram import Arrow, Box, Diagram, Order

CHARACTER: Final = 7.9  # the width of one, at the font's size
LONGEST_TITLE: Final = 32
_GAP: Final = 56
_ROW_GAP: Final = 34
_MARGIN: Final = 34


def as_svg(diagram: Diagram, *, extra_lines: int = 0) -> str:
    """Boxes and arrows are numbered, in `data-box` and `data-arrow`, as the diagram has them."""
    layout = _Layout(Order(diagram), extra_lines)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{layout.width}" '
            f'height="{layout.height}" viewBox="0 0 {layout.width} {layout.height}" role="img" '
            'font-family="ui-monospace, Menlo, DejaVu Sans Mono, monospace" font-size="13">',
            '<rect class="paper" width="100%" height="100%" fill="#fff"/>',
            *(layout.arrow(number, arrow) for number, arrow in enumerate(diagram.arrows)),
            *(layout.box(number, box) for number, box in enumerate(diagram.boxes)),
            "</svg>",
        ]
    )


class _Layout:
    """Each box has a cell of a grid. An arrow that passes columns has a row of its own in them."""

    def __init__(self, order: Order, extra_lines: int) -> None:
        self._order = order
        self._extra_lines = extra_lines
        self._box_height = 34 + 20 * extra_lines
        self._column: dict[Box, int] = {}
        self._row: dict[Box | Arrow, int] = {}
        self._taken: set[tuple[int, int]] = set()
        self._choose_columns()
        self._choose_rows()
        self._widths: dict[int, int] = defaultdict(lambda: 154 if extra_lines else 60)
        for box, column in self._column.items():
            wanted = round(min(len(box.title), LONGEST_TITLE) * CHARACTER) + 24
            self._widths[column] = max(self._widths[column], wanted)
        self._lefts = [_MARGIN]
        for column in range(max(self._column.values(), default=0) + 1):
            self._lefts.append(self._lefts[-1] + self._widths[column] + _GAP)
        self.width = self._lefts[-1] - _GAP + _MARGIN
        self._middles: dict[int, int] = {}
        self.height = _MARGIN - 10
        with_boxes = {self._row[box] for box in order.boxes}
        for row in sorted(set(self._row.values())):
            height = self._box_height * (row in with_boxes)
            self._middles[row] = self.height + height // 2
            self.height += height + _ROW_GAP
        self.height -= 10

    def _choose_columns(self) -> None:
        order, columns = self._order, self._column
        for box in order.boxes:
            before = (columns[arrow.source.box] for arrow in order.onward(order.entering[box]))
            columns[box] = max(before, default=-1) + 1
        for box in reversed(order.boxes):  # a side branch stands next to the stage that it feeds
            after = [columns[arrow.target.box] for arrow in order.onward(order.leaving[box])]
            if after and not order.entering[box]:
                columns[box] = min(after) - 1

    def _choose_rows(self) -> None:
        order, columns = self._order, self._column
        for box in order.boxes:
            arrivals = order.onward(order.entering[box])
            wanted = min((self._row[arrow] for arrow in arrivals), default=0)
            if box not in self._row:
                self._row[box] = self._claim(columns[box], columns[box] + 1, wanted)
            for position, arrow in enumerate(order.onward(order.leaving[box])):
                target, wanted = arrow.target.box, self._row[box] + position
                is_only = len(order.onward(order.entering[target])) == 1
                row = self._claim(columns[box] + 1, columns[target] + is_only, wanted)
                self._row[arrow] = row
                if is_only:
                    self._row[target] = row
        for box in order.boxes:
            for arrow in order.back(order.leaving[box]):
                target = arrow.target.box
                lower = max(self._row[box], self._row[target])
                way = 1 if lower > 1 else -1  # near the top, the way back is shorter above
                self._row[arrow] = self._claim(columns[target], columns[box] + 1, lower + way, way)

    def _claim(self, start: int, stop: int, row: int, way: int = 1) -> int:
        """The first row from `row` on that is free in these columns."""
        columns = range(start, stop)
        row = next(r for r in count(row, way) if not any((c, r) in self._taken for c in columns))
        self._taken.update((column, row) for column in columns)
        return row

    def _port(self, box: Box, arrow: Arrow, siblings: list[Arrow]) -> int:
        siblings = sorted(siblings, key=lambda sibling: self._row[sibling] >= 0)
        share = (siblings.index(arrow) + 1) / (len(siblings) + 1) - 0.5
        return self._middles[self._row[box]] + round(share * (self._box_height + 8))

    def box(self, number: int, box: Box) -> str:
        column = self._column[box]
        x, width = self._lefts[column], self._widths[column]
        y = self._middles[self._row[box]] - self._box_height // 2
        group = clip(box.group.title, (width + _GAP) // 6 - 2) if box.group else ""
        lines = "".join(
            f'<text class="line" x="{x + 12}" y="{y + 42 + 20 * line}" font-size="12" '
            f'data-room="{int((width - 18) / 7.3)}"></text>'
            for line in range(self._extra_lines)
        )
        return (
            f'<g class="box" data-box="{number}"><title>{escape(box.title)}</title>'
            f'<rect x="{x}" y="{y}" width="{width}" height="{self._box_height}" rx="7" '
            f'fill="{"#eef4ff" if group else "#f6f8fa"}" stroke="#57606a"/>'
            f'<text class="note" x="{x + 2}" y="{y - 5}" font-size="9.5" fill="#57606a">'
            f"{escape(group)}</text>"
            f'<text class="name" x="{x + 12}" y="{y + 22}" fill="#1f2328">'
            f"{escape(clip(box.title, LONGEST_TITLE))}</text>{lines}</g>"
        )

    def arrow(self, number: int, arrow: Arrow) -> str:
        order, source, target = self._order, arrow.source.box, arrow.target.box
        first, last = self._column[source], self._column[target]
        x1, y1 = (
            self._lefts[first] + self._widths[first],
            self._port(source, arrow, order.leaving[source]),
        )
        x2, y2 = self._lefts[last], self._port(target, arrow, order.entering[target])
        y = self._middles[self._row[arrow]]
        if arrow in order.feedback:
            path = f"C{x1 + 38} {y1} {x1 + 38} {y} {x1} {y} H{x2} "
            path += f"C{x2 - 40} {y} {x2 - 40} {y2} {x2 - 7} {y2}"
        elif last == first + 1:
            path = _curve(x1, y1, x2 - 7, y2)
        else:
            path = f"{_curve(x1, y1, x1 + _GAP, y)} H{x2 - _GAP} {_curve(x2 - _GAP, y, x2 - 7, y2)}"
        streams = "".join(
            f'<text class="note" x="{x}" y="{y - 4}" font-size="10" fill="#57606a" '
            f'text-anchor="{anchor}">{stream}</text>'
            for stream, siblings, x, y, anchor in (
                (arrow.source.stream, order.leaving[source], x1 + 4, y1, "start"),
                (arrow.target.stream, order.entering[target], x2 - 9, y2, "end"),
            )
            if (stream or len(siblings) > 1) and not arrow.runs
        )
        dashes = ' stroke-dasharray="4 4"' if arrow.runs else ""
        return (
            f'<g class="arrow" data-arrow="{number}">'
            f'<path d="M{x1} {y1} {path}" fill="none" stroke="#57606a" stroke-width="1.4"{dashes}/>'
            f'<polygon points="{x2},{y2} {x2 - 8},{y2 - 4} {x2 - 8},{y2 + 4}" fill="#57606a"/>'
            f"{streams}</g>"
        )


def _curve(x1: int, y1: int, x2: int, y2: int) -> str:
    half = (x1 + x2) // 2
    return f"C{half} {y1} {half} {y2} {x2} {y2}"
