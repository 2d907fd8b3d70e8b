"""Gives a new file the access that an old one has."""

import errno
import os
import stat
import sys
from pathlib import Path

from .torn_writes import ATTRIBUTE

# These vouch for the old content, and writing to a file voids them.
_OF_CONTENT = {"security.capability", "security.ima", "security.evm", ATTRIBUTE}


def copy_access(old: Path, new: int) -> bool:
    """Copy the owner, group, access control list, other extended attributes and mode.

    Returns False if the system refuses some of that, as it does to give a file away.
    """
    wanted, present = old.stat(), os.fstat(new)
    try:
        if (wanted.st_uid, wanted.st_gid) != (present.st_uid, present.st_gid):
            os.fchown(new, wanted.st_uid, wanted.st_gid)
        if sys.platform == "linux":  # Python has these calls nowhere else.
            _copy_attributes(old, new)
        os.fchmod(new, stat.S_IMODE(wanted.st_mode))
    except OSError:
        return False
    return True


if sys.platform == "linux":

    def _copy_attributes(old: Path, new: int) -> None:
        attributes, inherited = _attributes(old), _attributes(new)
        for name in inherited.keys() - attributes.keys():  # from the directory's default list
            os.removexattr(new, name)
        # The list goes last, as it may take away our own right to write the others.
        for name in sorted(attributes, key=lambda name: name.startswith("system.")):
            if inherited.get(name) != attributes[name]:
                os.setxattr(new, name, attributes[name])

    def _attributes(file: Path | int) -> dict[str, bytes]:
        try:
            names = os.listxattr(file)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            names = []
        return {name: os.getxattr(file, name) for name in names if name not in _OF_CONTENT}
