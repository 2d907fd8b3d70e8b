"""Requests from bytes, with no socket."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.effort import examples
from support.http import chunked, request

from pipeflow.servers.http._budget import Budget
from pipeflow.servers.http._settings import Settings
from pipeflow.servers.http.protocol.http1_parser import BadRequest, Parser

CHUNKED = "Transfer-Encoding: chunked"


def parse(*pieces, max_body=10**6):
    """What a handler would see of each request, and the status of a refusal."""
    parser, status = Parser(Settings(max_body=max_body), Budget(10**9), websockets=True), None
    taken = []
    try:
        for piece in pieces:
            parser.feed(piece)
            while parser.requests:
                taken.append(parser.requests.popleft())
                if parser.unparsed:
                    parser.feed(b"")
    except BadRequest as bad:
        status = bad.status
    taken += parser.requests
    whole = [each for each in taken if each._upload is None or each._upload.complete]
    seen = [(r.method, r.raw_path, r.query, r.version, r.headers, r.body) for r in whole]
    return seen, status


def cut(data, places):
    return [data[a:b] for a, b in pairwise([0, *sorted(places), len(data)]) if a < b]


words = st.text("abcXYZ019-_.", min_size=1, max_size=12)


@st.composite
def requests(draw):
    """The bytes of a request, and what they mean."""
    method = draw(st.sampled_from(["GET", "POST", "PUT", "DELETE", "PATCH"]))
    path, query = "/" + draw(words), draw(st.just("") | words)
    values = st.text('ab ,;="\t\xe9', max_size=20)
    fields = draw(st.lists(st.tuples(words.map("X-{}".format), values), max_size=4))
    if draw(st.booleans()):
        fields += [("Connection", "Upgrade"), ("Upgrade", "h2c")]
    pieces = draw(st.lists(st.binary(min_size=1, max_size=40), max_size=3))
    if draw(st.booleans()):
        fields.append(("Transfer-Encoding", "chunked"))
        body = chunked(*pieces, trailer=draw(st.sampled_from([b"", b"X-Sum: 1\r\nHost: b\r\n"])))
    else:
        body = b"".join(pieces)
        fields.append(("Content-Length", str(len(body))))
    head = request(path + "?" * bool(query) + query, method, [f"{n}: {v}" for n, v in fields])
    headers = [(n.lower().encode(), v.strip().encode("latin-1")) for n, v in fields]
    meaning = method, path.encode(), query.encode(), "1.1", [(b"host", b"test"), *headers]
    return head + body, (*meaning, b"".join(pieces))


@examples(150)
@given(st.lists(requests(), min_size=1, max_size=3), st.data())
def test_any_split_of_the_bytes_gives_the_same_requests(sent, data):
    wire = b"".join(raw for raw, _ in sent)
    expected = [meaning for _, meaning in sent], None
    assert parse(wire) == expected
    assert parse(*cut(wire, range(len(wire)))) == expected
    assert parse(*cut(wire, data.draw(st.sets(st.integers(0, len(wire)))))) == expected


@examples(200)
@given(st.lists(requests(), min_size=1, max_size=2), st.data())
def test_damaged_bytes_give_the_same_requests_and_refusal_however_they_are_split(sent, data):
    wire = bytearray(b"".join(raw for raw, _ in sent))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(wire)))
        damage = st.sampled_from([b"", b"\r", b"\n", b" ", b":", b"\0", b"0", b"#", b"\xff"])
        wire[at : at + data.draw(st.integers(0, 2))] = data.draw(damage)
    seen, status = parse(bytes(wire))
    seen_split, status_split = parse(*cut(bytes(wire), range(len(wire))))
    assert seen == seen_split
    assert (status is None) == (status_split is None)


def post(*headers, body=b"", version="1.1"):
    return request("/", "POST", headers, version=version) + body


REFUSED = {
    "length and chunks": (post("Content-Length: 5", CHUNKED, body=chunked()), 400),
    "chunks and length": (post(CHUNKED, "Content-Length: 5", body=chunked()), 400),
    "two lengths": (post("Content-Length: 1", "Content-Length: 2", body=b"xx"), 400),
    "a list of lengths": (post("Content-Length: 1, 2", body=b"xx"), 400),
    "a signed length": (post("Content-Length: +1", body=b"x"), 400),
    "an empty length": (post("Content-Length:"), 400),
    "an enormous length": (post("Content-Length: " + "9" * 5000), 400),
    "an empty coding": (post("Transfer-Encoding:"), 400),
    "chunked not last": (post("Transfer-Encoding: chunked, gzip"), 400),
    "chunked twice": (post(CHUNKED, CHUNKED, body=chunked()), 400),
    "an unknown coding": (post("Transfer-Encoding: gzip, chunked", body=chunked()), 501),
    "chunks in HTTP/1.0": (post(CHUNKED, body=chunked(), version="1.0"), 400),
    "a bad chunk size": (post(CHUNKED, body=b"0x1\r\nx\r\n0\r\n\r\n"), 400),
    "a long chunk": (post(CHUNKED, body=b"1\r\nxx\r\n0\r\n\r\n"), 400),
    "a bare LF in a chunk line": (post(CHUNKED, body=b"1;a\nx\r\n0\r\n\r\n"), 400),
    "a bare LF in the head": (b"GET / HTTP/1.1\r\nHost: a\nX: b\r\n\r\n", 400),
    "space before a colon": (post("Content-Length : 1", body=b"x"), 400),
    "a folded header": (post("X: a", " b"), 400),
    "a NUL in a value": (post("X: a\0b"), 400),
    "no host": (b"GET / HTTP/1.1\r\n\r\n", 400),
    "two hosts": (post("Host: other"), 400),
    "an invalid host": (b"GET / HTTP/1.1\r\nHost: a/b\r\n\r\n", 400),
    "a bad escape in the host": (b"GET / HTTP/1.1\r\nHost: a%zz\r\n\r\n", 400),
    "a word in brackets": (b"GET / HTTP/1.1\r\nHost: [nonsense]\r\n\r\n", 400),
    "a bad IPv6 host": (b"GET / HTTP/1.1\r\nHost: [1::2::3]\r\n\r\n", 400),
    "RTSP": (b"GET / RTSP/1.0\r\n\r\n", 400),
    "a method in lower case": (request("/", "get"), 501),
    "a method with a digit": (request("/", "FOO2"), 501),
    "a method of RTSP": (request("/", "PLAY"), 501),
    "a user in the target": (request("http://user@test/"), 400),
    "a fragment": (request("/a#b"), 400),
    "an asterisk for GET": (request("*"), 400),
    "a TLS greeting": (b"\x16\x03\x01\x02\x00\x01\x00", 400),
    "an unknown method": (request("/", "BREW"), 501),
    "CONNECT": (request("test:443", "CONNECT"), 501),
    "HTTP/2": (request(version="2.0"), 505),
    "an unknown expectation": (post("Expect: miracles"), 417),
    "a long target": (request("/" + "a" * 9000), 414),
    "a long header": (post("X: " + "a" * 66_000), 431),
    "an endless header": (b"GET / HTTP/1.1\r\nX: " + b"a" * 200_000, 431),
    "endless blank lines": (b"\r\n" * 100_000, 431),
    "many headers": (post(*["X: a"] * 200), 431),
    "an endless trailer": (post(CHUNKED, body=b"0\r\nX: " + b"a" * 200_000), 431),
    "an endless chunk extension": (post(CHUNKED, body=b"1;" + b"a" * 200_000), 431),
    "a large body": (post("Content-Length: 1000001"), 413),
    "a large chunked body": (post(CHUNKED, body=chunked(*[b"a" * 10_000] * 101)), 413),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_refused_with_its_status_and_nothing_after_it_is_read(case):
    wire, status = REFUSED[case]
    pieces = cut(wire, range(0, len(wire), 50_000))
    seen, refused = parse(request("/before"), *pieces, request("/after"))
    assert ([each[1] for each in seen], refused) == ([b"/before"], status)


def test_an_absolute_target_gives_the_path_and_replaces_the_host():
    [(_, path, query, _, headers, _)], _ = parse(request("http://other:81?a=1"))
    assert (path, query, headers) == (b"/", b"a=1", [(b"host", b"other:81")])


@pytest.mark.parametrize(
    "wire",
    [
        b"GET / HTTP/1.0\r\n\r\n",
        b"\r\n" + request(),
        request("*", "OPTIONS"),
        request(version="1.2"),
        b"GET / HTTP/1.1\r\nHost: a%2Db\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: [::ffff:127.0.0.1]\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: [fe80::1%25lo]\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: [v1.a]\r\n\r\n",
        post("Expect:"),
        post("Expect: 100-continue", "Expect: 100-Continue"),
        b"GET / HTTP/1.1\r\nHost: [::1]:80\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost:\r\n\r\n",
        post("Content-Length: " + "0" * 5000 + "1", body=b"x"),
        post("Transfer-Encoding: Chunked", body=b"01;name=value\r\nx\r\n0\r\n\r\n"),
    ],
)
def test_an_unusual_but_valid_request_is_accepted(wire):
    seen, status = parse(wire)
    assert (len(seen), status) == (1, None)


@pytest.mark.parametrize("body", [b"", b"x"])
def test_whatever_follows_a_closing_request_is_ignored(body):
    last = request("/", "POST", ["Connection: close"], body)
    for after in (request("/after"), b"\0junk"):
        seen, status = parse(last + after)
        assert (len(seen), status) == (1, None)


def test_any_number_of_upgrade_offers_may_share_a_read():
    seen, status = parse(request("/", "PUT", ["Connection: upgrade", "Upgrade: x"], b"x") * 2000)
    assert (len(seen), status) == (2000, None)


@pytest.mark.parametrize(("protocol", "outcome"), [(b"HTTP", (2, None)), (b"RTSP", (1, 400))])
def test_http_1_0_is_told_from_rtsp_wherever_the_bytes_are_split(protocol, outcome):
    wire = request() + b"GET / %b/1.0\r\nX: a\r\n\r\n" % protocol
    for places in (range(len(wire)), *([at] for at in range(len(wire)))):
        seen, status = parse(*cut(wire, places))
        assert (len(seen), status) == outcome
