"""The built-in handlers, as stages."""

import os
from typing import Any

import pipeflow as pf
from pipeflow.extend import named

from .._settings import CGI_TIMEOUT
from .cgi import Scripts
from .static import Files


def static(
    directory: str | os.PathLike[str], *, dotfiles: bool = False, listings: bool = False
) -> pf.Flow[Any, Any]:
    """A stage that answers requests for the files under `directory`, and passes all else on."""
    return files_stage(Files(directory, dotfiles=dotfiles, listings=listings))


def cgi(
    directory: str | os.PathLike[str], *, prefix: str = "/cgi-bin/", timeout: float = CGI_TIMEOUT
) -> pf.Flow[Any, Any]:
    """A stage that answers requests under `prefix` by running scripts, and passes all else on."""
    return scripts_stage(Scripts(directory, prefix, timeout))


def files_stage(files: Files) -> pf.Flow[Any, Any]:
    return named(pf.map(files.answer), "static")


def scripts_stage(scripts: Scripts) -> pf.Flow[Any, Any]:
    return named(pf.map(scripts.answer), "cgi")
