"""A mock of a service with limits on requests and tokens: `limited_service.py PORT KIND`.

`/ask/N` costs N tokens, and is answered in 50 ms or refused with 429 and Retry-After. `/report`
says what has happened. KIND is `window`, which slides, or `bucket`, which is refilled steadily.
"""

import asyncio
import json
import sys
from collections import deque
from math import ceil
from time import monotonic

REQUESTS, TOKENS, PER = 60, 8000, 1.0
LATENCY = 0.05


class Window:
    def __init__(self, size):
        self.size, self.spent = size, deque()

    def wait(self, cost, now):
        while self.spent and self.spent[0][0] <= now:
            self.spent.popleft()
        excess = sum(amount for _, amount in self.spent) + cost - self.size
        due = now
        for expiry, amount in self.spent:
            if excess > 0:
                due, excess = expiry, excess - amount
        return due - now

    def spend(self, cost, now):
        self.spent.append((now + PER, cost))


class Bucket:
    def __init__(self, size):
        self.size, self.full_at = size, 0.0

    def wait(self, cost, now):
        return max(0, max(self.full_at, now) + (cost / self.size - 1) * PER - now)

    def spend(self, cost, now):
        self.full_at = max(self.full_at, now) + cost / self.size * PER


async def main(port, kind):
    requests, tokens = kind(REQUESTS), kind(TOKENS)
    report = {"calls": 0, "refused": 0, "tokens": 0}

    async def answer(path):
        if path == "/report":
            return "200 OK", json.dumps(report)
        cost, now = int(path.rpartition("/")[2]), monotonic()
        report["calls"] += 1
        if wait := max(requests.wait(1, now), tokens.wait(cost, now)):
            report["refused"] += 1
            return f"429 Too Many Requests\r\nRetry-After: {ceil(wait)}", ""
        requests.spend(1, now)
        tokens.spend(cost, now)
        report.update(tokens=report["tokens"] + cost, first=report.get("first", now), last=now)
        await asyncio.sleep(LATENCY)
        return "200 OK", str(cost)

    async def serve(reader, writer):
        try:
            while True:
                status, body = await answer(
                    (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
                )
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    await (await asyncio.start_server(serve, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), {"window": Window, "bucket": Bucket}[sys.argv[2]]))
