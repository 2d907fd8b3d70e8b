"""A recording in the terminal, a step at a time."""

import os
import select
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from .._words import clip
from ..drawing.text import rows_of
from .recording import Frame, Look, Recording

_STYLES: Final = {
    "unstarted": "dim",
    "ready": "green",
    "reading": "blue",
    "writing": "yellow",
    "outside": "magenta",
    "waiting": "magenta",
    "ended": "dim",
}
_KEYS: Final = "→ step   ← back   space play   + - speed   home end   q quit"
_MOVES: Final = {
    **dict.fromkeys([b"\x1b[C", b"\x1bOC", b"\x1b[B", b"\n", b"l", b"n"], 1),
    **dict.fromkeys([b"\x1b[D", b"\x1bOD", b"\x1b[A", b"\x7f", b"h", b"p"], -1),
    **dict.fromkeys([b"\x1b[F", b"\x1bOF", b"\x1b[4~", b"G"], 10**9),
    **dict.fromkeys([b"\x1b[H", b"\x1bOH", b"\x1b[1~", b"g"], -(10**9)),
}
_GLANCE: Final = 0.25  # seconds between looks at the terminal's size, while paused


def narrate(recording: Recording) -> Iterator[str]:
    """The steps in words, for where there is no terminal."""
    for number, frame in enumerate(recording.frames):
        yield f"{number:4}  {frame.caption}"
        yield from (f"      {line}" for line in frame.report.splitlines())


def play(recording: Recording, *, playing: bool) -> None:
    """Show the recording until the user quits. Raises `OSError` if there is no terminal."""
    player = _Player(recording, playing)
    console = Console()
    with _keyboard() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            # Not from LINES and COLUMNS, which are often stale.
            size = os.get_terminal_size(keyboard)
            console.size = size.columns or 80, size.lines or 24
            live.update(player.screen(*console.size), refresh=True)
            while not (keys := _read_keys(keyboard, player.pause if player.playing else _GLANCE)):
                if player.playing or os.get_terminal_size(keyboard) != size:
                    break
            if not keys and player.playing:
                player.move(1)
            if not all(map(player.press, keys)):
                return


@contextmanager
def _keyboard() -> Iterator[int]:
    # Not standard input, which may have been the pipeline's.
    with open("/dev/tty", "rb", buffering=0) as terminal:
        usual = termios.tcgetattr(terminal)
        try:
            tty.setcbreak(terminal.fileno(), termios.TCSANOW)
            yield terminal.fileno()
        finally:
            termios.tcsetattr(terminal, termios.TCSANOW, usual)


def _read_keys(keyboard: int, timeout: float) -> list[bytes]:
    if not select.select([keyboard], [], [], timeout)[0]:
        return []
    typed = os.read(keyboard, 1024) or b"q"
    keys = []
    while typed:
        keys.append(next((key for key in _MOVES if typed.startswith(key)), typed[:1]))
        typed = typed[len(keys[-1]) :]
    return keys


class _Player:
    def __init__(self, recording: Recording, playing: bool) -> None:
        self.playing = playing
        self.pause = 0.6
        self._frames = recording.frames
        self._rows = rows_of(recording.diagram)
        self._at = self._top = 0

    def move(self, by: int) -> None:
        last = len(self._frames) - 1
        self._at = max(0, min(self._at + by, last))
        self.playing &= self._at < last

    def press(self, key: bytes) -> bool:
        """False to quit."""
        if key in _MOVES:
            self.playing = False
            self.move(_MOVES[key])
        elif key == b" ":
            self._at %= max(len(self._frames) - 1, 1)
            self.playing = not self.playing
        elif key in (b"+", b"=", b"-"):
            self.pause = max(0.02, min(self.pause * (1.5 if key == b"-" else 1 / 1.5), 3))
        return key not in (b"q", b"\x04")

    def screen(self, width: int, height: int) -> Group:
        frame = self._frames[self._at]
        place = f"step {self._at} of {len(self._frames) - 1}{', playing' if self.playing else ''}"
        story = Text(frame.caption, "bold").append(
            f"\n{frame.report}" if frame.report else "", "not bold"
        )
        told = story.wrap(Console(width=width), width)
        room = max(height - 4 - max(len(told), 2), 3)
        return Group(
            Text.assemble((place, "bold"), "   ", (_KEYS, "dim"), no_wrap=True),
            *self._visible(frame, width, room),
            Text(),
            *told,
        )

    def _visible(self, frame: Frame, width: int, room: int) -> Iterator[Text]:
        """As many rows as there is room for, scrolled to the stage that has just run."""
        rows = self._rows
        acting = next((n for n, row in enumerate(rows) if row.box and row.box is frame.actor), None)
        if acting is not None:
            self._top = max(min(self._top, acting), acting - room + 1)
        self._top = max(0, min(self._top, len(rows) - room))
        longest = min(max((len(row.box.title) for row in rows if row.box), default=0), width // 3)
        indent = " " * (max((len(row.lanes) for row in rows), default=0) + longest + 6)
        yield Text(f"{indent}in/out", "dim")
        for lanes, box, note in rows[self._top : self._top + room]:
            line = Text(no_wrap=True, overflow="ellipsis")
            line.append("▶ " if box and box is frame.actor else "  ", "bold")
            line.append(f"{lanes}  ")
            if box is None:
                line.append(f"  {note}", "dim")
            else:
                look = frame.looks.get(box, Look())
                line.highlight_words(["●"], _STYLES[look.kind])
                style = "reverse" if box is frame.actor else "dim" if look.kind == "ended" else ""
                line.append(clip(box.title, longest).ljust(longest), style)
                line.append_text(_describe(look))
            yield line


def _describe(look: Look) -> Text:
    if look.kind == "unstarted":
        return Text()
    awaited = (
        f" {'→' if look.kind == 'writing' else '←'} {look.waits_for}" if look.waits_for else ""
    )
    line = Text.assemble((f" {look.taken:>3}/{look.written:<3}", "dim"))
    line.append(f" {look.doing}", _STYLES[look.kind])
    record = Text(look.record, "bold black on yellow")
    if look.kind == "writing":
        return Text.assemble(line, " ", record, (awaited, "dim"))
    return Text.assemble(line, (awaited, "dim"), ", offers " if look.record else "", record)
