"""Finds the files that a pattern matches, as bash does with `globstar`.

The library's `glob` passes over a folder that it cannot read, follows links round in circles, and
reads `[^a]` as its opposite.
"""

import errno
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Final

MAX_ALTERNATIVES: Final = 10_000
_CLASSES: Final = {
    "alnum": r"[^\W_]",
    "alpha": r"[^\W\d_]",
    "blank": r"[ \t]",
    "digit": "[0-9]",
    "lower": "[a-zß-öø-ÿ]",
    "punct": r"[!-/:-@\[-`{-~]",
    "space": r"\s",
    "upper": "[A-ZÀ-ÖØ-Þ]",
    "xdigit": "[0-9A-Fa-f]",
}
_SET: Final = r"\[(?P<negated>[!^]?+)(?P<members>\]?+(?>\[:\w+:\]|\\.|[^\]])*+)\]"
_TOKEN: Final = re.compile(rf"(?P<any>\*+)|(?P<one>\?)|{_SET}|\\?(?P<plain>.)", re.DOTALL)
_MEMBER: Final = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
# The first pair of braces that has a comma and no other braces within it.
_BRACES: Final = re.compile(r"(?<!\\)\{([^{},]*(?:,[^{},]*)+)\}")
_REPEATED: Final = re.compile(r"(?<![^/])\*\*/(?=\*\*(?:/|\Z))")
_NOT_THERE: Final = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG


def matching_files(pattern: str) -> list[str]:
    """Their names in order, each once. Raises `OSError` for a folder that cannot be read."""
    names: dict[str, None] = {}
    for alternative in _alternatives(pattern):
        *parts, last = _REPEATED.sub("", alternative).split("/")
        if last == "**":
            parts.append(last)
        folders = [""]
        for place, part in enumerate(parts):
            # As in bash, a ** that is neither first nor last may end in a link.
            is_outer = place == 0 or (last == "**" and place == len(parts) - 1)
            found = (_folders(each, part, to_links=not is_outer) for each in folders)
            folders = list(dict.fromkeys(chain.from_iterable(found)))
        files = [found for folder in folders for found in _files(folder, last)]
        names |= dict.fromkeys(sorted(files))
    return list(names)


def _alternatives(pattern: str) -> Iterator[str]:
    waiting, count = [pattern], 0
    while waiting:
        if braces := _BRACES.search(text := waiting.pop()):
            before, after = text[: braces.start()], text[braces.end() :]
            waiting += [before + choice + after for choice in reversed(braces[1].split(","))]
        elif (count := count + 1) > MAX_ALTERNATIVES:
            raise ValueError(f"the braces make more than {MAX_ALTERNATIVES:,} patterns")
        else:
            yield text


def _folders(folder: str, part: str, *, to_links: bool) -> list[str]:
    """Those that `part` matches in `folder`. Each, unless it is "", ends in a slash."""
    if part == "**":
        found, links = [folder], list[str]()
        for each in found:
            for entry in _entries(each, lambda name: name[0] != "."):
                if entry.is_dir(follow_symlinks=False):
                    found.append(f"{each}{entry.name}/")
                elif to_links and _is_folder(entry):
                    links.append(f"{each}{entry.name}/")
        return found + links
    if isinstance(matcher := _matcher(part), str):
        return [f"{folder}{matcher}/"]
    return [f"{folder}{entry.name}/" for entry in _entries(folder, matcher) if _is_folder(entry)]


def _files(folder: str, part: str) -> list[str]:
    if not isinstance(matcher := _matcher(part), str):
        return [folder + entry.name for entry in _entries(folder, matcher) if not _is_folder(entry)]
    try:
        os.lstat(path := folder + matcher)
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
        return []
    return [] if os.path.isdir(path) else [path]


def _entries(folder: str, matches: Callable[[str], object]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder or ".") as entries:
            return [entry for entry in entries if matches(entry.name)]
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
        return []


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
        return False


@lru_cache(maxsize=64)
def _matcher(part: str) -> Callable[[str], object] | str:
    """A test of a name; or the name itself, if `part` has no wildcard."""
    tokens = list(_TOKEN.finditer(part))
    if all(token["plain"] for token in tokens):
        return "".join(token["plain"] for token in tokens)
    pieces = [""]  # between the stars
    for token in tokens:
        if token["any"]:
            pieces.append("")
        elif token["plain"]:
            pieces[-1] += re.escape(token["plain"])
        else:
            pieces[-1] += "." if token["one"] else _set(token["members"], bool(token["negated"]))
    first, *rest = pieces
    # Each piece but the last takes its first chance, so no name takes exponential time.
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    start = "" if tokens[0]["plain"] == "." else r"(?!\.)"
    return re.compile(start + first + middle + (f".*{rest[-1]}" if rest else ""), re.S).fullmatch


def _set(members: str, is_negated: bool) -> str:
    choices = ["(?!)"]
    for name, low, high in _MEMBER.findall(members):
        if name and name not in _CLASSES:
            raise ValueError(f"there is no class [:{name}:]; there are {', '.join(_CLASSES)}")
        if name:
            choices.append(_CLASSES[name])
        elif low <= (high or low):
            choices.append(f"[{re.escape(low)}-{re.escape(high or low)}]")
    return f"(?!{'|'.join(choices)})." if is_negated else f"(?>{'|'.join(choices)})"
