"""Stages that read and write files, and the console."""

import errno
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from anyio import to_thread

from ...extend import IO, ExpandInParts, Place, Placed, Scanner, Source, SpecError, Work, builtin
from ...extend.operands import require_string
from ..neighbours import counting_after, next_takes
from .compression import Format, format_of
from .encoding import Decoding, decoding_of, encoding_at, encoding_of
from .extension import Extension
from .following import Follower, ends_lines_as_ascii
from .globbing import matching_files
from .headings import Heading
from .lines import CrlfLine, FirstLine, LineDecoder
from .reading import counted_lines, file_blocks, file_lines, standard_input_lines
from .replacement import Replacement
from .several import FileReader
from .targets import Stream, is_stream, standard_output
from .writing import Target, as_lines, writing

T = TypeVar("T")

FilePath = str | os.PathLike[str]


def _console_operands(scanner: Scanner) -> dict[str, Any]:
    return {"eof": require_string(scanner)} if scanner.keyword("EOF", "NOEOF") == "eof" else {}


@builtin("CONSole", "TERMinal", effects=True, operands=_console_operands)
def console(
    *, eof: str | None = None, encoding: str | None = None, keep_stray_bytes: bool = False
) -> Placed[Any, Any]:
    """First in a pipeline, read lines from standard input. Elsewhere, print records and pass them.

    Reading goes on to the end of the input, or to a line that equals the EOF string. An empty line
    is a null record. Last in a pipeline, it ends quietly when its reader has gone.

    Syntax:
        CONSole [{NOEOF, EOF dstring}]

    Example:
        literal fig| console
        => fig
    """
    decoding = decoding_of(encoding, keep_stray_bytes)

    def read(place: Place, io: IO[Any, Any]) -> AsyncGenerator[list[str], None]:
        blocks = standard_input_lines(decoding, marks_crlf=next_takes(place, CrlfLine))
        return blocks if eof is None else _up_to(eof, blocks)

    def choose(place: Place) -> Work[Any, Any]:
        if place.first:
            return Source(partial(read, place), asynchronous=True, blocks=True)
        if eof is not None:
            raise SpecError("console: EOF is for reading, so this console must be first")
        codec = encoding_at(place, encoding)
        return writing(place, "console", lambda: standard_output(codec), as_lines(codec))

    return Placed(choose)


async def _up_to(
    end: str, blocks: AsyncGenerator[list[str], None]
) -> AsyncGenerator[list[str], None]:
    async with aclosing(blocks):
        async for lines in blocks:
            if end in lines:
                yield lines[: lines.index(end)]
                return
            yield lines


def _path_operand(scanner: Scanner) -> dict[str, Any]:
    """All of the operands, so that a name may have blanks. It may be quoted, too."""
    scanner.require(scanner.peek_word() or None, "a file name")
    name = scanner.rest().strip()
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        return {"path": name[1:-1]}
    return {"path": os.path.expanduser(name)}


def _name_of(path: FilePath) -> str:
    name = os.fspath(path)
    if not name or "\0" in name:
        raise ValueError(f"{name!r} cannot be the name of a file")
    return name


def _check_access(name: str, doing: str, *needs: tuple[str, int]) -> None:
    """Refuse before anything runs what would only fail later."""
    try:
        if os.path.isdir(name) or name.endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        with suppress(FileNotFoundError):
            os.stat(name)  # a loop of links, a name too long, a file in place of a folder
        for path, access in needs:
            os.stat(path)
            if not os.access(path, access, effective_ids=True):
                where = "" if path == name else f' in the folder "{path}"'
                raise OSError(errno.EACCES, os.strerror(errno.EACCES) + where)
    except OSError as error:
        raise SpecError(f'cannot {doing} "{name}": {error.strerror}') from error


def _decoder(place: Place, decoding: Decoding, name: str) -> LineDecoder:
    return LineDecoder(decoding, f'"{name}"', marks_crlf=next_takes(place, CrlfLine))


def _reading(
    name: str, blocks: Callable[[Place, IO[Any, Any]], AsyncGenerator[Any, None]], *, many: bool
) -> Placed[Any, Any]:
    def choose(place: Place) -> Work[Any, Any]:
        _check_access(name, "read", (name, os.R_OK))
        rereads = not is_stream(name)
        return Source(partial(blocks, place), asynchronous=True, blocks=many, rereads=rereads)

    return Placed(choose)


def _writing(
    stage: str,
    name: str,
    kind: type[Replacement | Extension],
    encoding: str | None,
    *,
    is_text: bool = True,
) -> Placed[Any, Any]:
    """Unless `is_text`, records are bytes, which Latin-1 carries as text unchanged."""
    if encoding is not None:
        encoding_of(encoding)

    def choose(place: Place) -> Work[Any, Any]:
        if place.first:
            raise SpecError(f'"{stage}" cannot be first in a pipeline: it has nothing to write')
        chosen: Callable[[str, str, Format | None], Target] = Stream if is_stream(name) else kind
        needs = [(name, os.W_OK)] if os.path.exists(name) else []
        if chosen is Replacement or not needs:
            needs.append((os.path.dirname(os.path.realpath(name)), os.W_OK | os.X_OK))
        _check_access(name, "write", *needs)
        codec = encoding_at(place, encoding)
        target = partial(chosen, name, codec, format_of(name) if is_text else None)
        render = as_lines(codec) if is_text else lambda data: b"".join(data).decode(codec)
        return writing(place, f"{stage} {name}", target, render)

    return Placed(choose)


@builtin("<", inputs=0, gives=(str, CrlfLine), operands=_path_operand)
def read_file(
    path: FilePath, *, encoding: str | None = None, keep_stray_bytes: bool = False
) -> Placed[Any, str]:
    """Read a file, and write a record for each line.

    A missing file is an error before anything runs. The kind of line end, a byte order mark and a
    missing final newline make no difference. A byte that is not valid in the encoding fails the
    stage, unless stray bytes are kept. A file whose name ends in .gz, .bz2 or .xz is decompressed.

    Syntax:
        < file

    Example:
        literal fig| > fruit.txt | hole | append < fruit.txt
        => fig
    """
    name, decoding = _name_of(path), decoding_of(encoding, keep_stray_bytes)

    def lines(place: Place, io: IO[Any, Any]) -> AsyncGenerator[list[str], None]:
        decoder = _decoder(place, decoding, name)
        if (counting := counting_after(place)) is not None:
            return counted_lines(io, counting, name, decoder)
        return file_lines(name, decoder)

    return _reading(name, lines, many=True)


@builtin(">", effects=True, keeps_receipts=True, operands=_path_operand)
def write_file(path: FilePath, *, encoding: str | None = None) -> Placed[T, T]:
    """Replace a file with the records, a line each, and pass them on.

    The file changes at end of file and in one step, so a pipeline may read and replace the same
    file. A run that fails leaves the old one. A name that ends in .gz, .bz2 or .xz is compressed.

    Syntax:
        > file

    Example:
        literal fig lime| split | > fruit.txt | count lines
        => 2
    """
    return _writing(">", _name_of(path), Replacement, encoding)


@builtin(">>", effects=True, selects=True, takes=(Heading,), operands=_path_operand)
def append_file(path: FilePath, *, encoding: str | None = None) -> Placed[T, T]:
    """Add the records to the end of a file, a line each, and pass them on.

    Each batch of whole lines is written under the file's lock, so several programs can share a
    log. A last line that had no newline gets one first. It compresses as `>` does. After `tocsv`,
    the rows join the table that the file has, in the order of its columns.

    Syntax:
        >> file

    Example:
        literal fig| >> log.txt | >> log.txt | hole | append < log.txt
        => fig
        => fig
    """
    return _writing(">>", _name_of(path), Extension, encoding)


@builtin("GETfiles", gives=(str, CrlfLine, FirstLine), operands=lambda scanner: {})
def getfiles(
    *, encoding: str | None = None, keep_stray_bytes: bool = False
) -> Placed[FilePath, str]:
    """Take a file name from each record, and write the lines of that file, as `<` does.

    Blank records are passed over. A missing file fails the stage. If `fromcsv` comes next, it reads
    each file by its own header.

    Example:
        literal fig| > fruit.txt | hole | append literal fruit.txt| getfiles
        => fig
    """
    decoding = decoding_of(encoding, keep_stray_bytes)

    def choose(place: Place) -> Work[FilePath, str]:
        crlf, first = next_takes(place, CrlfLine), next_takes(place, FirstLine)
        reader = partial(
            FileReader, marks_crlf=crlf, marks_first=first, counting=counting_after(place)
        )
        return ExpandInParts(lambda io: nullcontext(reader(io, decoding)))

    return Placed(choose)


def _glob_operands(scanner: Scanner) -> dict[str, Any]:
    can_be_missing = bool(scanner.keyword("CANBEMISSING"))
    return {"can_be_missing": can_be_missing, "pattern": _path_operand(scanner)["path"]}


@builtin("GLOB", inputs=0, gives=(str,), operands=_glob_operands)
def glob(pattern: FilePath, *, can_be_missing: bool = False) -> Source[str]:
    """Write the names of the files that match a pattern, in order.

    `*`, `?`, `[abc]`, `[^abc]` and `{a,b}` match as in bash. So does `**`, for any depth of
    folders: it never goes on through a link. Folders are left out, and so is a name that begins
    with a dot unless the pattern has that dot. A folder that may not be read fails the stage. So
    does a pattern that matches nothing, unless CANBEMISSING is given.

    Syntax:
        GLOB [CANBEMISSING] pattern

    Example:
        literal fig| > b.txt | > a.txt | hole | append glob *.txt
        => a.txt
        => b.txt
    """
    wanted = _name_of(pattern)

    def matches() -> list[str]:
        names = matching_files(wanted)
        if not (names or can_be_missing):
            raise FileNotFoundError(f'no file matches "{wanted}"; CANBEMISSING allows that')
        return names

    async def read(io: IO[Any, str]) -> AsyncGenerator[list[str], None]:
        yield await to_thread.run_sync(matches)

    return Source(read, asynchronous=True, blocks=True, rereads=True)


def _follow_operands(scanner: Scanner) -> dict[str, Any]:
    found: dict[str, Any] = {}
    while option := scanner.keyword("FROMEND", "CANBEMISSING", "OLDDIR"):
        if option == "olddir":
            found["old_folder"] = os.path.expanduser(scanner.require(scanner.word(), "a folder"))
        else:
            found["from_end" if option == "fromend" else "can_be_missing"] = True
    return found | _path_operand(scanner)


@builtin("FOLLOW", inputs=0, endless=True, gives=(str, CrlfLine), operands=_follow_operands)
def follow(
    path: FilePath,
    *,
    from_end: bool = False,
    can_be_missing: bool = False,
    old_folder: FilePath | None = None,
    encoding: str | None = None,
    keep_stray_bytes: bool = False,
) -> Placed[Any, str]:
    """Write the lines of a log, and then each line that is added to it, until the run is stopped.

    A line is written once it has its line end. If the log is rotated, by renaming or by copying and
    truncating, each of its files is read to its end in turn, however far behind the pipeline is.
    FROMEND passes over the lines that are there already. CANBEMISSING waits for the file to appear.
    OLDDIR names the folder of the rotated files, if that is neither the log's nor directly in it.

    Syntax:
        FOLLOW [FROMEND] [CANBEMISSING] [OLDDIR folder] file

    Example:
        literal fig| > app.log | hole | append follow app.log | take 1
        => fig
    """
    name, decoding = _name_of(path), decoding_of(encoding, keep_stray_bytes)
    codec, folder = decoding.encoding, None if old_folder is None else _name_of(old_folder)
    if format_of(name):
        raise ValueError("a compressed file cannot be followed: read it with <")
    if from_end and not ends_lines_as_ascii(codec):
        raise ValueError(f"FROMEND cannot find where a line begins in {codec}")

    def choose(place: Place) -> Work[Any, str]:
        if is_stream(name):
            raise SpecError(f'cannot follow "{name}", which is not a regular file')
        if os.path.exists(name) or not can_be_missing:
            _check_access(name, "follow", (name, os.R_OK))
        if folder and not (os.path.isdir(folder) or can_be_missing):
            raise SpecError(f'cannot follow "{name}": there is no folder "{folder}"')

        def decoder(offset: int) -> LineDecoder:
            source = f'"{name}", counted from byte {offset},' if offset else f'"{name}"'
            return LineDecoder(decoding, source, marks_crlf=next_takes(place, CrlfLine))

        def lines(io: IO[Any, str]) -> AsyncGenerator[list[str], None]:
            bookmark = place.shared.get((Follower, place.node))  # which a checkpoint leaves there
            follower = Follower(name, codec, decoder, from_end=from_end, old_folder=folder)
            return follower.lines(io, bookmark)

        return Source(lines, asynchronous=True, blocks=True, rereads=True)

    return Placed(choose)


@builtin("READBYTES", inputs=0, operands=_path_operand)
def read_bytes(path: FilePath) -> Placed[Any, bytes]:
    """Read a file as blocks of bytes, for `deframe` to cut.

    The bytes are those on disk, whatever the suffix.

    Syntax:
        READBYTES file

    Example:
        literal fig| > fruit.txt | hole | append readbytes fruit.txt
        => b'fig\\n'
    """
    name = _name_of(path)
    return _reading(name, lambda place, io: file_blocks(name), many=False)


@builtin("WRITEBYTES", effects=True, keeps_receipts=True, operands=_path_operand)
def write_bytes(path: FilePath) -> Placed[bytes, bytes]:
    """Replace a file, as `>` does, with records of bytes and nothing between them.

    Syntax:
        WRITEBYTES file

    Example:
        literal f i g| split | encode | writebytes fruit.txt | hole | append < fruit.txt
        => fig
    """
    return _writing("writebytes", _name_of(path), Replacement, "latin-1", is_text=False)
