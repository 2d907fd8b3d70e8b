"""`>` and `>>` keep a file's access, and write wherever a shell could."""

import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

import anyio
import pytest

import pipeflow as pf

ACL = "system.posix_acl_access"
# The owner and user 1234 may read and write; the group and others may do nothing.
ENTRIES = (1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)
LIST = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f").write_text("b\na\n")
    return Path("f")


def set_attribute(*arguments):
    try:
        os.setxattr(*arguments)
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")


def access(file):
    status = file.stat()
    attributes = {name: os.getxattr(file, name) for name in os.listxattr(file)}
    return status.st_mode, status.st_uid, status.st_gid, attributes


def refusing(number):
    def call(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("refused", [None, "setxattr", "fchmod"])
def test_a_replaced_file_has_the_same_access_and_attributes(file, refused, monkeypatch):
    set_attribute(file, "user.origin", b"here")
    set_attribute(file, ACL, LIST)
    before = access(file)
    if refused:
        monkeypatch.setattr(os, refused, refusing(errno.EPERM))
    pf.pipe("< f | sort | take 1 | > f").run_sync()
    assert (file.read_text(), access(file), os.listdir()) == ("a\n", before, ["f"])


def test_a_replaced_file_does_not_gain_the_folders_default_list(file):
    set_attribute(".", "system.posix_acl_default", LIST)
    before = access(file)
    pf.pipe("< f | > f").run_sync()
    assert access(file) == before


@pytest.mark.parametrize(("call", "number"), [("fchmod", errno.EPERM), ("replace", errno.EBUSY)])
def test_a_file_that_is_written_in_place_is_put_back_too(file, call, number, monkeypatch):
    monkeypatch.setattr(os, call, refusing(number))
    with pytest.raises(pf.StageError, match="does not begin"):
        pf.pipe("literal new| > f | hole | append < f | sort numeric").run_sync()
    assert (file.read_text(), os.listdir()) == ("b\na\n", ["f"])
    pf.pipe("literal c| > f").run_sync()
    assert (file.read_text(), os.listdir()) == ("c\n", ["f"])


@pytest.fixture(params=["drop directory", "no open file description locks"])
def awkward_place(request, monkeypatch):
    if request.param == "drop directory":  # by imitation, as no mode stops the superuser
        plain_open = os.open

        def open_no_directory(path, flags, *rest, **options):
            opener = refusing(errno.EACCES) if flags & os.O_DIRECTORY else plain_open
            return opener(path, flags, *rest, **options)

        monkeypatch.setattr(os, "open", open_no_directory)
    else:
        monkeypatch.setattr("pipeflow.locks._marks._proven_devices", set())
        monkeypatch.setattr("pipeflow.locks._marks._SET", -1)


async def test_files_are_written_where_no_tracked_lock_can_be_had(file, awkward_place):
    await pf.pipe("literal c| >> f | > g | >> h").run()
    assert [Path(name).read_text() for name in "fgh"] == ["b\na\nc\n", "c\n", "c\n"]
    assert stat.S_IMODE(os.stat("g").st_mode) == stat.S_IMODE(os.stat("h").st_mode)


async def test_appending_there_still_waits_for_a_plain_flock(file, awkward_place):
    async with anyio.create_task_group() as group:
        with file.open() as holder:
            fcntl.flock(holder, fcntl.LOCK_EX)
            group.start_soon(pf.pipe("literal c| >> f").run)
            await anyio.sleep(0.05)
            assert file.read_text() == "b\na\n"
    assert file.read_text() == "b\na\nc\n"


def test_a_crash_in_a_copy_in_place_could_leave_no_mixture(file, monkeypatch):
    def write_and_look(descriptor, data):
        os.write(descriptor, data)
        seen.add(file.read_text())

    seen = set()
    monkeypatch.setattr(os, "fchmod", refusing(errno.EPERM))
    monkeypatch.setattr("pipeflow.stages.files.replacement.BLOCK", 2)
    monkeypatch.setattr("pipeflow.stages.files.replacement.write_all", write_and_look)
    (pf.source("xy") | "> f").run_sync()
    assert seen == {"b\na\n", "x\n", "x\ny\n"}
