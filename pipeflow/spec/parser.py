"""Cuts a specification into pipelines and stages, and reads their labels and options."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

from ..errors import SpecError, without_passwords
from ..graph.declaration import INPUT, OUTPUT, Call
from ..graph.graph import Connector, Element, Pipeline, Use
from .scanner import Scanner, abbreviates

MAX_LENGTH: Final = 1_000_000

_LABEL = re.compile(r"\s*([^\s:.()/]+)(?:\.([^\s:.]*))?:")
_CONNECTOR = re.compile(r"\s*\*(?:\.([^\s:.]*)(?:\.([^\s:.]*))?)?:")
_OPTIONS = re.compile(r"\s*\(([^)]*)(\)?)")
_STREAM_ID = re.compile(r"(?![0-9]+$)[A-Za-z0-9]{1,4}")

# Reads a stage's name and operands, to the end of the scanner.
ReadStage = Callable[[Scanner], Call]


@dataclass
class Syntax:
    separator: str = "|"
    end: str | None = None
    escape: str | None = None


def parse(
    text: str, read_stage: ReadStage, is_secret: Callable[[str], bool]
) -> tuple[Pipeline, ...]:
    """The pipelines that `text` describes. Raises `SpecError`."""
    if len(text) > MAX_LENGTH:
        raise SpecError(f"a specification may have at most {MAX_LENGTH:,} characters")
    shown = without_passwords(text, is_secret)
    syntax, whole = Syntax(), Scanner(text, locate=lambda why, at: SpecError(why, shown, at))
    has_options = read_options(whole, syntax)
    pipelines: list[list[Element]] = [[]]
    pieces = list(_cut(text, shown, whole.position, syntax))
    for number, (piece, ends_pipeline) in enumerate(pieces):
        if piece.at_end():
            follows_options = has_options and number == 0 and not ends_pipeline
            follows_last_end = 0 < number == len(pieces) - 1 and not pipelines[-1]
            if not (follows_options or follows_last_end):
                raise piece.error("a stage is missing here")
        else:
            pipelines[-1].append(_element(piece, read_stage))
        if ends_pipeline:
            pipelines.append([])
    return tuple(tuple(pipeline) for pipeline in pipelines if pipeline)


def _cut(text: str, shown: str, position: int, syntax: Syntax) -> Iterator[tuple[Scanner, bool]]:
    """Each stage's text, with escapes undone, and whether its pipeline ends with it."""
    characters: list[str] = []
    offsets: list[int] = []

    def piece() -> Scanner:
        at = [*offsets, position]
        scanner = Scanner("".join(characters), locate=lambda why, n: SpecError(why, shown, at[n]))
        characters.clear()
        offsets.clear()
        return scanner

    while position < len(text):
        character, following = text[position], text[position + 1 : position + 2]
        is_special = character in (syntax.separator, syntax.end)
        if character == syntax.escape or (is_special and following == character):
            if not following:
                raise SpecError("nothing follows the escape character", shown, position)
            characters.append(following)
            offsets.append(position)
            position += 1
        elif is_special:
            yield piece(), character == syntax.end
        else:
            characters.append(character)
            offsets.append(position)
        position += 1
    yield piece(), True


def _element(piece: Scanner, read_stage: ReadStage) -> Element:
    here = piece.error("")
    if match := _CONNECTOR.match(piece.text):
        piece.position = match.end()
        if not piece.at_end():
            raise piece.error("a connector stands alone")
        side = next(
            (s for s in (INPUT, OUTPUT) if abbreviates(match[1] or "", s[:2].upper() + s[2:])), None
        )
        if match[1] and side is None:
            raise piece.error('a connector is "*.input:" or "*.output:"', match.start(1))
        return Connector(side, match[2] or 0, text=here.text, offset=here.offset)
    label = stream_id = None
    if match := _LABEL.match(piece.text):
        label, stream_id = match.groups()
        if len(label) > 8:
            raise piece.error("a label has at most eight characters")
        if stream_id is not None and not _STREAM_ID.fullmatch(stream_id):
            reason = "a stream id is up to four letters or digits, and not all digits"
            raise piece.error(reason, match.start(2))
        piece.position = match.end()
    call = None
    if label is None or not piece.at_end():
        read_options(piece, None)
        piece.skip_blanks()
        call = read_stage(piece.remainder())
    return Use(call, label, stream_id, text=here.text, offset=here.offset)


def read_options(scanner: Scanner, syntax: Syntax | None) -> bool:
    """Read options in parentheses, if they come next. Only global ones may change `syntax`."""
    match = _OPTIONS.match(scanner.text, scanner.position)
    if match is None:
        return False
    if not match[2]:
        raise scanner.error("this parenthesis is not closed")
    scanner.position = match.end()
    options = Scanner(match[1], locate=lambda why, at: scanner.error(why, match.start(1) + at))
    while not options.at_end():
        if options.keyword("TRACE", "LISTERR", "LISTRC", "LISTCMD"):
            pass
        elif options.keyword("MSGLevel", "NOMSGLevel"):
            options.require(options.word(), "a message level")
        elif syntax is None:
            raise options.error(f'"{options.peek_word()}" is not an option of a stage')
        elif options.keyword("NAME"):
            options.require(options.word(), "a name")
        elif options.keyword("STAGESEP", "SEParator"):
            syntax.separator = _special(options)
        elif options.keyword("ENDchar"):
            syntax.end = _special(options)
        elif options.keyword("ESCape"):
            syntax.escape = _special(options)
        else:
            raise options.error(f'"{options.peek_word()}" is not an option of a specification')
    if syntax is not None:
        specials = list(filter(None, (syntax.separator, syntax.end, syntax.escape)))
        if len(set(specials)) < len(specials):
            reason = "the separator, the end character and the escape must differ"
            raise scanner.error(reason, match.start(1))
    return True


def _special(options: Scanner) -> str:
    return options.require(options.character(), "one character, or two hexadecimal digits")
