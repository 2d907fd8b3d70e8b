"""Checkpoints by key

A checkpoint's cost is the CPU time that it adds to a flow. sqlite3 looks up the same keys, which
are hashes, 500 to a query, and inserts the new ones, with a commit for each 50,000 and a cache of
64 MB. A job is a run over the first half of the keys, a run over all of them, and the opening of
the file once more, which is when pipeflow sorts the last run's keys.
"""

import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import pipeflow as pf

from .harness import ROUNDS, compare


def keys(count):
    return (f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}" for number in range(count))


def our_job(path, count):
    options = {} if path is None else {"checkpoint": path, "key": str}
    for size in count // 2, count, 0:
        pf.source(keys(size), **options).run_sync()


def sqlite_job(path, count):
    for size in count // 2, count:
        source = keys(size)
        if path is None:
            while list(islice(source, 500)):
                pass
            continue
        with closing(sqlite3.connect(path)) as db:
            db.executescript(
                "pragma locking_mode = exclusive; pragma cache_size = -65536;"
                "create table if not exists done (key primary key) without rowid"
            )
            while batch := list(islice(source, 50_000)):
                new = []
                for start in range(0, len(batch), 500):
                    some = batch[start : start + 500]
                    query = f"select key from done where key in ({','.join('?' * len(some))})"
                    known = {key for (key,) in db.execute(query, some)}
                    new += [(key,) for key in some if key not in known]
                with db:
                    db.executemany("insert into done values (?)", new)


def added_cost(job, count):
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        job(None, count)
        between = time.process_time()
        job(Path(folder, "state"), count)
        return count / (time.process_time() - between - (between - began))


def compared(count, ours, theirs, rounds):
    return compare(
        f"A checkpoint of {count:,} keys",
        ours,
        {"sqlite3 alone": theirs},
        unit="keys/CPU s",
        goals={"sqlite3 alone": 1 / 1.5},
        rounds=rounds,
    )


def run(few=100_000, many=10_000_000):
    jobs = our_job, sqlite_job
    yield from compared(few, *(partial(added_cost, job, few) for job in jobs), ROUNDS)
    with ProcessPoolExecutor(2) as both:  # Each takes over a minute, and only CPU time counts.
        futures = [both.submit(added_cost, job, many) for job in jobs]
        yield from compared(many, *(future.result for future in futures), 1)
