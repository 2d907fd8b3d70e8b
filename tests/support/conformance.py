"""The conformance cases, whose keys and sources are in conformance/README.md."""

import json
from pathlib import Path

FILE = Path(__file__).resolve().parents[1] / "conformance" / "cases.jsonl"
CASES = [json.loads(line) for line in FILE.read_text().splitlines()]
