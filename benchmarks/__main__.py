"""`python -m benchmarks [NAME...]` runs the comparisons and rewrites their part of the page."""

import importlib
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from . import page

NAMES = [
    "engine",
    "files",
    "scripts",
    "stages",
    "streams",
    "embedding",
    "jobs",
    "checkpoints",
    "cores",
    "crawl",
    "etl",
    "sizing",
    "tcp",
    "http",
    "smtp",
    "relay",
    "smtp_host",
    "locks",
    "workers",
    "redis_streams",
    "kafka",
    "rabbitmq",
]


def measure(name):
    module = importlib.import_module(f"benchmarks.{name}")
    rows = []
    for row in module.run():
        print(page.row(row), flush=True)
        rows.append(row)
    return page.section(name, module.__doc__, rows)


if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := set(chosen) - set(NAMES):
        sys.exit(f"no such benchmark: {', '.join(unknown)}; choose from {', '.join(NAMES)}")
    for name in chosen:
        print(f"\n{name}", flush=True)
        # In a fresh process, so that no benchmark inherits the heap or the pinning of another.
        with ProcessPoolExecutor(1, get_context("fork")) as fresh:
            page.update(name, fresh.submit(measure, name).result(), NAMES)
