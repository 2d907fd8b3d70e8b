"""Finding the user's own code in a stack."""

import os
import sys
import traceback
from collections.abc import Sequence

_FRAMES_SHOWN = 12


def is_users_file(path: str) -> bool:
    """Whether this source file is neither pipeflow's, nor Python's, nor an installed package's."""
    import sysconfig

    package = os.path.dirname(os.path.dirname(__file__))
    servers = getattr(sys.modules.get("pipeflow.servers"), "__path__", ())  # apart in a checkout
    others = package, *servers, *map(sysconfig.get_path, ("stdlib", "purelib"))
    return not path.startswith(("<", *(directory + os.sep for directory in others)))


def describe_stack(frames: Sequence[traceback.FrameSummary]) -> dict[str, object]:
    """Log fields for a stack whose innermost frame is last. `at` is the user's own last line."""
    if not frames:
        return {}
    # The first frame is the script that started the command.
    own = [frame for frame in frames[1:] if is_users_file(frame.filename)]
    culprit = (own or frames)[-1]
    return {
        "at": f"{culprit.filename}:{culprit.lineno} in {culprit.name}",
        "line": culprit.line,
        "stack": "".join(traceback.format_list(frames[-_FRAMES_SHOWN:])).rstrip(),
    }
