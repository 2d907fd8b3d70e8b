"""`glob`, with bash as the oracle."""

import errno
import os
import random
import subprocess
from pathlib import Path

import pytest

import pipeflow as pf

NAMES = ["a", "b", "ab.txt", "b.txt", ".h", ".h.txt", "A1", "é.txt", "-n", "a b", "[a]", "^", "*"]
PARTS = [
    *("*", "*", "?", "*.txt", "a*", ".*", "a", "b", "..", "*b*t", "{a,b}*", "*.{txt,log}"),
    *("[^a]*", "[!a]*", "[ab]", "[a-c]*", "[c-a]*", "[]^]", "[[]a]", "[a", "[.]h", "[a-]*"),
    *(r"\*", r"a\ b", "[[:upper:]][[:digit:]]", "[^[:alpha:]]*"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "a/a/a").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/a/a")  # so that `..` stays within the test's folder


def grow(folder, chance, depth, link_targets):
    for name in chance.sample(NAMES, 7):
        path, kind = folder / name, chance.random()
        if depth and kind < 0.4:
            path.mkdir()
            grow(path, chance, depth - 1, link_targets)
        elif kind < 0.55:
            path.symlink_to(chance.choice(link_targets))
        else:
            path.touch()


def by_bash(bash, patterns):
    loop = (
        'for f in {}; do [[ -L $f || -e $f ]] && [[ ! -d $f ]] && printf "%s\\n" "$f"; done; echo /'
    )
    script = "\n".join(map(loop.format, patterns))
    command = [bash, "-O", "globstar", "-O", "nullglob", "-c", script]
    printed = subprocess.check_output(command, env={"LC_ALL": "C.UTF-8"}, encoding="utf-8")
    return [list(dict.fromkeys(names.splitlines())) for names in printed.split("/\n")[:-1]]


@pytest.mark.parametrize("seed", range(4))
def test_glob_agrees_with_bash_on_random_trees(seed, program):
    chance, links_to_folders = random.Random(seed), seed % 2
    targets = [".", "a", "b", "b.txt"] if links_to_folders else ["missing", "/dev/null"]
    grow(Path(), chance, 3, targets)
    patterns = ["**", "**/*.txt"]
    for _ in range(80):
        parts = chance.choices(PARTS, k=chance.randint(1, 3))
        for _ in range(chance.choice([0, 0, 1, 1, 1, 2])):
            parts.insert(chance.randint(0, len(parts)), "**")
        patterns.append("/".join(parts))
    expected = dict(zip(patterns, by_bash(program("bash"), patterns), strict=True))
    assert sum(map(bool, expected.values())) > 10
    for pattern, names in expected.items():
        assert pf.stages.glob(pattern, can_be_missing=True).collect_sync() == names, pattern


def test_only_two_stars_in_the_middle_look_into_a_linked_folder():
    os.makedirs("logs/new")
    Path("logs/new/a").touch()
    os.symlink("new", "logs/latest")
    assert pf.pipe("glob logs/**/a").collect_sync() == ["logs/latest/a", "logs/new/a"]
    for pattern in "**/a", "logs/**":
        assert pf.stages.glob(pattern).collect_sync() == ["logs/new/a"]
    assert pf.pipe("glob logs/latest/**").collect_sync() == ["logs/latest/a"]


def test_a_folder_that_may_not_be_read_fails_the_stage(monkeypatch):
    def scandir(path, real=os.scandir):  # by imitation, as no mode stops the superuser
        if path.startswith("secret"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return real(path)

    os.mkdir("secret")
    Path("a.txt").touch()
    monkeypatch.setattr(os, "scandir", scandir)
    assert pf.pipe("glob *").collect_sync() == ["a.txt"]
    with pytest.raises(pf.StageError, match=r"Permission denied.*secret"):
        pf.pipe("glob **/*.txt").collect_sync()


def test_no_pattern_takes_exponential_time():
    Path("a" * 200).touch()
    assert pf.stages.glob("*a" * 40 + "*b", can_be_missing=True).collect_sync() == []
    with pytest.raises(pf.StageError, match="more than 10,000 patterns"):
        pf.stages.glob("{a,b}" * 40).run_sync()
