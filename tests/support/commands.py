"""Running a command within the test's process, which saves starting Python and loading pipeflow.

It is for commands that end by themselves, and that change nothing which other tests could see.
"""

import os
import subprocess
import sys
from contextlib import chdir
from unittest import mock

from click.testing import CliRunner

from pipeflow.cli.main import main


def in_process(*arguments, cwd=".", input="", env=None):
    """Like `subprocess.run` with text. An exception that would be a traceback is raised."""
    words = list(map(str, arguments))
    with chdir(cwd), mock.patch.object(sys, "path", list(sys.path)):
        folder, before = os.getcwd(), set(sys.modules)
        try:
            done = CliRunner().invoke(main, words, input, env, catch_exceptions=False)
        finally:
            for name in set(sys.modules) - before:  # The next test has its own of that name.
                if getattr(sys.modules[name], "__file__", "") == os.path.join(folder, f"{name}.py"):
                    del sys.modules[name]
    return subprocess.CompletedProcess(words, done.exit_code, done.stdout, done.stderr)
