"""Awkward files, through the command

`pipeflow run` beside the Python script that a person would write, or beside `xargs`. Each is a
whole process, so start-up is included, with bytecode cached. Their outputs are checked to be equal.
"""

import csv
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from .harness import BIN, compare, rate

FILES, ROWS, COMMANDS = 20_000, 300_000, 1000
WORDS = ["Müller", "O'Brien", 'the "Annex"', "São Paulo", "12, Main St", "fig", "café", "a-1"]

LOOKUP = """
masters = {}
for line in open('masters'):
    masters.setdefault(line.split(None, 1)[0], line)
for line in open('details'):
    if master := masters.get(line.split(None, 1)[0]):
        write(line); write(master)
"""
# A specification, its number of records, the script that does the same, and the goal.
JOBS = [
    (
        "glob logs/*.log | getfiles | count lines | console",
        FILES,
        "import glob\nn = 0\nfor name in sorted(glob.glob('logs/*.log')):\n"
        " with open(name) as file: n += sum(1 for _ in file)\nprint(n)",
        1.0,
    ),
    (
        "glob packed/*.gz | getfiles | count lines | console",
        FILES // 4,
        "import glob, gzip\nn = 0\nfor name in sorted(glob.glob('packed/*.gz')):\n"
        " with gzip.open(name, 'rt') as file: n += sum(1 for _ in file)\nprint(n)",
        None,
    ),
    (
        "glob tables/*.csv | getfiles | fromcsv | field city | console",
        FILES // 4,
        "import csv, glob\nfor name in sorted(glob.glob('tables/*.csv')):\n"
        " with open(name, newline='') as file:\n"
        "  for row in csv.DictReader(file): write(row['city'] + '\\n')",
        None,
    ),
    (
        "< rows.csv | fromcsv | field name city | console",
        ROWS,
        "import csv\nfor row in csv.DictReader(open('rows.csv', newline='')):\n"
        " write(row['name'] + '\\t' + row['city'] + '\\n')",
        1.0,
    ),
    (
        "< notes.csv | fromcsv | tojson | console",
        ROWS // 3,
        "import csv, json\nencode = json.JSONEncoder(ensure_ascii=False, separators=',:').encode\n"
        "for row in csv.DictReader(open('notes.csv', newline='')): write(encode(row) + '\\n')",
        None,
    ),
    (
        "< rows.jsonl | fromjson | tocsv | console",
        ROWS // 2,
        "import csv, json\nout = csv.DictWriter(sys.stdout, ['id', 'name', 'city', 'price'], "
        "lineterminator='\\n')\nout.writeheader()\n"
        "out.writerows(map(json.loads, open('rows.jsonl')))",
        None,
    ),
    (
        "< rows.jsonl | fromjson | field id price | console",
        ROWS // 2,
        "import json\nfor row in map(json.loads, open('rows.jsonl')):\n"
        " write(f\"{row['id']}\\t{row['price']}\\n\")",
        None,
    ),
    ("(end ?) < details | l: lookup w1 | console ? < masters | l:", ROWS * 2, LOOKUP, 0.6),
    (
        "(end ?) < details | l: lookup w1 | console ? < masters | l: | > /dev/null",
        ROWS * 2,
        LOOKUP + "    else: null.write(line)",
        None,
    ),
    (
        f"follow details | take {ROWS * 2} | console",
        ROWS * 2,
        "[*map(write, open('details'))]",
        None,
    ),
]


def make_files():
    chance = random.Random(1)

    def row(number, between=" "):
        name, city = (between.join(chance.sample(WORDS, 2)) for _ in range(2))
        return {"id": number, "name": name, "city": city, "price": chance.randrange(9999) / 100}

    def table(name, rows):
        with open(name, "w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)

    def lines(name, texts):
        Path(name).write_text("\n".join(texts) + "\n")

    rows = [row(number) for number in range(ROWS)]
    table("rows.csv", rows)
    table("notes.csv", [row(number, "\n") for number in range(ROWS // 3)])
    lines("rows.jsonl", map(json.dumps, rows[: ROWS // 2]))
    lines("masters", (f"k{n} {row['name']}" for n, row in enumerate(rows[: ROWS // 2])))
    lines("details", (f"k{chance.randrange(ROWS)} order {n} é" for n in range(ROWS * 2)))
    lines("numbers", map(str, range(COMMANDS)))
    for folder in "logs", "packed", "tables":
        os.mkdir(folder)
    for number in range(FILES):
        lines(f"logs/{number}.log", (each["name"] for each in rows[number : number + 5]))
    for number in range(FILES // 4):
        table(f"tables/{number}.csv", rows[number : number + 10])
        data = Path(f"logs/{number}.log").read_bytes()
        Path(f"packed/{number}.gz").write_bytes(gzip.compress(data))


def contests():
    """Each job's specification, count, peer's name, two commands, and goal."""
    start = "import sys\nwrite, null = sys.stdout.write, open('/dev/null', 'w')\n"
    for spec, count, script, goal in JOBS:
        yield spec, count, "a script", [sys.executable, "-c", start + script], goal
    xargs = ["xargs", "-a", "numbers", "-P2", "-n1", "echo"]
    yield "< numbers | pool 2 command echo {} | console", COMMANDS, "xargs -P2", xargs, 0.9


def printed(command):
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(Path("bytecode").absolute())}
    for name in "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED":
        environment.pop(name, None)
    with tempfile.TemporaryFile() as output:
        subprocess.run(command, stdout=output, env=environment, check=True)
        output.seek(0)
        return output.read()


def run():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        make_files()
        for spec, count, peer, theirs, goal in contests():
            ours = [BIN / "pipeflow", "run", spec]
            if sorted(printed(ours).splitlines()) != sorted(printed(theirs).splitlines()):
                raise AssertionError(f"{spec}: pipeflow and {peer} disagree")
            yield from compare(
                f"`{spec}`",
                rate(count, lambda ours=ours: printed(ours)),
                {peer: rate(count, lambda theirs=theirs: printed(theirs))},
                goals={peer: goal} if goal else None,
            )
