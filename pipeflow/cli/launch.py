"""The `pipeflow` program."""

import os
import sys
from importlib import import_module

_MAIL_PROGRAMS = ("sendmail", "mailq", "newaliases")


def main() -> None:
    """sendmail may be run for each message, and so does not wait for the other commands to load."""
    name, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
    if name not in _MAIL_PROGRAMS and arguments[:1] == ["sendmail"]:
        name = arguments.pop(0)
    if name in _MAIL_PROGRAMS:
        sys.exit(import_module("pipeflow.servers.smtp.sendmail").main(arguments, name))
    from .main import main as command

    command(prog_name="pipeflow")
