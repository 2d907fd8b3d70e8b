"""Static files."""

import email
import os
import tracemalloc
from email.utils import formatdate

import anyio.to_thread
import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import http2
from support.http import connected, echo, fetch, request, serving, talking_to
from support.sockets import certificate, client_tls, server_tls

from pipeflow import net
from pipeflow.servers.http import Request, cgi, serve, static
from pipeflow.servers.http.handlers.conditions import parse_ranges, precondition_status

DIGITS = b"0123456789"
WHEN = 1_700_000_000


@pytest.fixture
def site(tmp_path):
    root = tmp_path / "site"
    files = {
        "index.html": b"home",
        "digits.txt": DIGITS,
        "empty": b"",
        "dir/index.html": b"inner",
        "dir/é <b>.js": b"script",
        "bare/file": b"file",
        ".env": b"secret",
        ".git/config": b"secret",
        "../outside": b"secret",
        "../site-private/file": b"secret",
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    os.utime(root / "digits.txt", (WHEN, WHEN + 0.5))
    links = {
        "out": "../outside",
        "up": "..",
        "sibling": "../site-private",
        "dotted": ".env",
        "loop": "loop",
        "alias": "digits.txt",
        "bare/there": root / "dir",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    return root


async def test_files_are_served_with_their_types(site):
    expected = {
        "/": (b"home", "text/html; charset=utf-8"),
        "/dir/": (b"inner", "text/html; charset=utf-8"),
        "/dir/%C3%A9%20%3Cb%3E.js?v=1": (b"script", "text/javascript; charset=utf-8"),
        "/empty": (b"", "application/octet-stream"),
        "/alias": (DIGITS, "application/octet-stream"),
        "/bare/there/": (b"inner", "text/html; charset=utf-8"),
    }
    async with talking_to(directory=site) as client:
        for target, (body, kind) in expected.items():
            reply = await client.ask(target)
            assert (reply.status, reply.body, reply.headers["content-type"]) == (200, body, kind)
            head = await client.ask(target, "HEAD")
            assert head.headers | {"date": ""} == reply.headers | {"date": ""}


async def test_nothing_outside_the_directory_or_hidden_in_it_is_reachable(site):
    targets = """/../outside /%2e%2e/outside /dir/..%2f..%2foutside /out /up/outside /sibling/file
        /.env /%2eenv /.git/config /dotted /loop /pipe /bare/ /digits.txt/ /digits.txt%00 /missing
        /..%5coutside"""
    async with talking_to(directory=site) as client:
        for target in [*targets.split(), "/" + "a" * 300, f"/{site.parent}/outside"]:
            assert (await client.ask(target)).status == 404, target


async def test_dotfiles_and_listings_can_be_turned_on(site):
    (site / "dir/index.html").unlink()
    async with talking_to(directory=site, dotfiles=True, listings=True) as client:
        assert (await client.ask("/.env")).body == b"secret"
        assert (await client.ask("/../outside")).status == 404
        assert (await client.ask("/up/")).status == 404
        page = (await client.ask("/dir/")).body.decode()
    assert '<a href="./%C3%A9%20%3Cb%3E.js">é &lt;b&gt;.js</a>' in page


async def test_a_listing_leaves_out_dotfiles(site):
    (site / "index.html").unlink()
    async with talking_to(directory=site, listings=True) as client:
        page = (await client.ask("/")).body
    assert b"digits.txt" in page
    assert b".env" not in page


@pytest.mark.parametrize(
    ("target", "root_path", "location"),
    [("/dir?x=1", "", "/dir/?x=1"), ("//dir", "", "/dir/"), ("/dir", "/app", "/app/dir/")],
)
async def test_a_directory_is_redirected_to_its_slash(site, target, root_path, location):
    async with talking_to(directory=site, root_path=root_path) as client:
        reply = await client.ask(target)
    assert (reply.status, reply.headers["location"]) == (301, location)


async def test_other_methods_are_told_what_is_allowed(site):
    async with talking_to(directory=site) as client:
        for method, status in (("POST", 405), ("OPTIONS", 200)):
            reply = await client.ask("/digits.txt", method, body=b"body")
            assert (reply.status, reply.headers["allow"]) == (status, "GET, HEAD, OPTIONS")


async def test_what_is_not_a_file_goes_on_to_the_app(site):
    async with talking_to(directory=site, app=echo) as client:
        assert (await client.ask("/digits.txt")).body == DIGITS
        assert (await client.ask("/api")).body == b"/api"
        assert (await client.ask("/digits.txt", "POST", body=b"!")).body == b"/digits.txt!"


async def test_a_changed_file_and_a_repointed_root_are_seen_at_once(site):
    current = site.parent / "current"
    current.symlink_to(site)
    async with talking_to(directory=current) as client:
        before = await client.ask()
        (site / "index.html").write_bytes(b"new home")
        after = await client.ask(headers=[f"If-None-Match: {before.headers['etag']}"])
        assert after.body == b"new home"
        current.unlink()
        current.symlink_to(site / "dir")
        assert (await client.ask()).body == b"inner"


async def test_conditions_and_ranges_are_honoured(site):
    then, earlier = formatdate(WHEN, usegmt=True), formatdate(WHEN - 1, usegmt=True)
    async with talking_to(directory=site) as client:
        first = await client.ask("/digits.txt")
        etag = first.headers["etag"]
        assert first.headers["last-modified"] == then
        cases = [
            ([f'If-None-Match: "x", W/{etag}'], 304, b""),
            (["If-None-Match: *"], 304, b""),
            (['If-None-Match: "x"', f"If-Modified-Since: {then}"], 200, DIGITS),
            ([f"If-Modified-Since: {then}"], 304, b""),
            (["If-Modified-Since: Tue Nov 14 22:13:20 2023"], 304, b""),
            (["If-Modified-Since: Tuesday, 14-Nov-23 22:13:20 GMT"], 304, b""),
            ([f"If-Modified-Since: {earlier}"], 200, DIGITS),
            (["If-Modified-Since: soon"], 200, DIGITS),
            (["If-Modified-Since: Sat, 99 Jan 2099 99:99:99 GMT"], 200, DIGITS),
            (["If-Modified-Since: Thu, 01 Jan 2099 00:00:99 GMT"], 200, DIGITS),
            (["If-Modified-Since: Wed, 31 Dec 2098 23:59:60 GMT"], 304, b""),
            (["If-None-Match:", f"If-Modified-Since: {then}"], 200, DIGITS),
            (["If-Match:"], 412, None),
            ([f"If-Match: {etag}", f"If-Unmodified-Since: {earlier}"], 200, DIGITS),
            ([f"If-Match: W/{etag}"], 412, None),
            ([f"If-Unmodified-Since: {earlier}"], 412, None),
            (["Range: bytes=2-4"], 206, b"234"),
            (["Range: bytes=-3"], 206, b"789"),
            (["Range: bytes=8-99"], 206, b"89"),
            (["Range: bytes=10-"], 416, None),
            (["Range: bytes=4-2"], 200, DIGITS),
            (["Range: lines=1-2"], 200, DIGITS),
            (["Range: bytes=0-,0-"], 200, DIGITS),
            (["Range: bytes=5-", f"If-Range: {etag}"], 206, b"56789"),
            (["Range: bytes=5-", f"If-Range: {then}"], 206, b"56789"),
            (["Range: bytes=5-", 'If-Range: "stale"'], 200, DIGITS),
            (["Range: bytes=5-", f"If-Range: W/{etag}"], 200, DIGITS),
            (["Range: bytes=5-", f"If-Range: {earlier}"], 200, DIGITS),
        ]
        for headers, status, body in cases:
            reply = await client.ask("/digits.txt", headers=headers)
            assert (reply.status, reply.body) == (status, body or reply.body), headers
        for header, place in (("2-4", "bytes 2-4/10"), ("10-", "bytes */10")):
            reply = await client.ask("/digits.txt", headers=[f"Range: bytes={header}"])
            assert reply.headers["content-range"] == place
        assert (await client.ask("/digits.txt", "HEAD", ["Range: bytes=2-4"])).status == 200


async def test_several_ranges_come_as_a_multipart_body(site):
    async with serving(directory=site) as server:
        reply = await fetch(server, "/digits.txt", headers=["Range: bytes=7-8, 0-1, 50-"])
    head = f"Content-Type: {reply.headers['content-type']}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + reply.body).get_payload()
    found = [(part["content-range"], part.get_payload()) for part in parts]
    assert found == [("bytes 7-8/10", "78"), ("bytes 0-1/10", "01")]


@pytest.mark.parametrize("way", ["sendfile", "tls", "from disk"])
async def test_a_large_file_is_sent_whole_in_little_memory(site, way, monkeypatch):
    content = os.urandom(1_000_003) * 16
    (site / "large").write_bytes(content)
    if way == "from disk":
        monkeypatch.setattr("pipeflow.servers.http._files._NOWAIT", None)
    async with (
        serving(directory=site, tls=server_tls() if way == "tls" else None) as server,
        connected(server, tls=client_tls() if way == "tls" else None) as client,
    ):
        assert (await client.ask("/digits.txt")).body == DIGITS
        client.send(request("/large"))
        tracemalloc.start()
        try:
            await client.head()
            position = 0
            while piece := await client.piece():
                assert content.startswith(piece, position)
                position += len(piece)
            assert tracemalloc.get_traced_memory()[1] < 5_000_000
        finally:
            tracemalloc.stop()
    assert position == len(content)


@pytest.mark.parametrize("then", ["nothing", "a change", "a long time"])
async def test_where_the_kernel_cannot_be_asked_only_a_file_just_read_needs_no_thread(
    site, then, monkeypatch
):
    trips, run_sync = [], anyio.to_thread.run_sync
    monkeypatch.setattr(anyio.to_thread, "run_sync", lambda job: trips.append(1) or run_sync(job))
    monkeypatch.setattr("pipeflow.servers.http._files._NOWAIT", None)
    monkeypatch.setattr("pipeflow.servers.http._files.monotonic", lambda: now)
    now, content = 0, os.urandom(600_000)
    (site / "large").write_bytes(content)
    async with talking_to(directory=site) as client:
        assert (await client.ask("/large")).body == content
        assert trips
        trips.clear()
        if then == "a change":
            os.utime(site / "large", (WHEN, WHEN))
        elif then == "a long time":
            now = 60
        assert (await client.ask("/large")).body == content
    assert bool(trips) == (then != "nothing")


async def test_a_file_that_shrinks_while_it_is_sent_shows_as_cut_short(site):
    (site / "large").write_bytes(bytes(32_000_000))
    async with talking_to(directory=site, errors=1) as client:
        client.send(request("/large"))
        await client.head()
        os.truncate(site / "large", 0)
        with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
            await client.body()


LARGE = 16_000_000


@pytest.mark.parametrize(
    ("mode", "size"), [("wb", LARGE), ("wb", LARGE + 1), ("wb", LARGE - 1), ("r+b", LARGE // 2)]
)
async def test_a_file_that_is_rewritten_while_it_is_sent_shows_as_cut_short(site, mode, size):
    (site / "large").write_bytes(bytes(LARGE))
    os.utime(site / "large", (WHEN, WHEN))
    async with http2.talking_to(directory=site, errors=2) as new, connected(new.server) as old:
        stream = new.open("/large")
        await new.until(lambda: stream.body)
        old.send(request("/large"))
        await old.head()
        with (site / "large").open(mode) as file:
            file.write(b"x" * size)
        with pytest.raises((h11.RemoteProtocolError, ConnectionResetError)):
            await old.body()
        assert not (await new.finished(stream)).ended


async def test_a_rewrite_is_noticed_in_a_file_of_modest_size_too(site):
    (site / "modest").write_bytes(bytes(500_000))
    os.utime(site / "modest", (WHEN, WHEN))
    async with http2.talking_to(directory=site, errors=1) as client:
        stream = client.open("/modest")
        await client.until(lambda: stream.body)
        (site / "modest").write_bytes(b"x" * 500_000)
        assert not (await client.finished(stream)).ended


@pytest.mark.parametrize("change", ["appended to", "replaced"])
async def test_a_file_that_grows_or_is_replaced_while_it_is_sent_arrives_as_it_was(site, change):
    (site / "large").write_bytes(content := os.urandom(LARGE))
    async with talking_to(directory=site) as client:
        client.send(request("/large"))
        await client.head()
        if change == "replaced":
            (site / "digits.txt").replace(site / "large")
        else:
            with (site / "large").open("ab") as file:
                file.write(b"more")
        assert await client.body() == content


positions = st.none() | st.integers(0, 40)


@given(st.lists(st.tuples(positions, positions), min_size=1, max_size=4), st.integers(1, 30))
def test_ranges_select_what_slicing_would(specs, size):
    text = [f"{'' if a is None else a}-{'' if b is None else b}" for a, b in specs]
    ranges = parse_ranges("bytes=" + " , ".join(text), size)
    if any(spec == (None, None) or (None not in spec and spec[0] > spec[1]) for spec in specs):
        assert ranges is None
        return
    whole = list(range(size))
    slices = [
        whole[::-1][:b][::-1] if a is None else whole[a : None if b is None else b + 1]
        for a, b in specs
    ]
    if sum(map(len, slices)) > size:
        assert ranges is None
    else:
        assert [list(span) for span in ranges] == [each for each in slices if each]


noise = st.lists(st.sampled_from([*"0159-,= \t²_+x", "bytes=", "9" * 5000])).map("".join)


@given(noise | noise.map("bytes={}".format), st.integers(0, 2**62))
def test_no_range_header_raises_or_reaches_outside_the_file(header, size):
    ranges = parse_ranges(header, size) or []
    assert all(0 <= span.start < span.stop <= size for span in ranges)
    assert sum(map(len, ranges)) <= size


date_words = [
    "Tue,",
    "14",
    "-1",
    "Nov",
    "2023",
    "9" * 30,
    "22:13:20",
    "1.2",
    ":",
    "GMT",
    "+0100",
    ",",
]


@given(st.lists(st.sampled_from(date_words) | st.text("ab0-+: ", max_size=4), max_size=7))
def test_no_date_raises(words):
    headers = [(b"if-modified-since", " ".join(words).encode())]
    assert precondition_status(Request("GET", b"/", headers), '"x"', WHEN) in (None, 304)


@pytest.mark.parametrize(
    ("target", "location"),
    [("//bare/file?x=1", "/bare/file?x=1"), ("/bare/%2Ffile", "/bare/file"), ("/dir//", "/dir/"),
     ("//", "/")],
)  # fmt: skip
async def test_a_doubled_slash_is_redirected_so_that_guards_see_the_true_path(
    site, target, location
):
    async with talking_to(directory=site) as client:
        reply = await client.ask(target)
    assert (reply.status, reply.headers["location"]) == (301, location)


async def test_a_compressed_file_is_not_labelled_as_what_it_unpacks_to(site):
    expected = {
        "a.tgz": ("application/gzip", None),
        "a.tar.gz": ("application/gzip", None),
        "a.txz": ("application/octet-stream", None),
        "a.svgz": ("image/svg+xml", "gzip"),
    }
    async with talking_to(directory=site) as client:
        for name, labels in expected.items():
            (site / name).write_bytes(DIGITS)
            headers = (await client.ask(f"/{name}")).headers
            assert (headers["content-type"], headers.get("content-encoding")) == labels
        assert (await client.ask("/a.svgz", headers=["Range: bytes=0-1,4-5"])).body == DIGITS


async def test_with_a_fixed_time_a_small_files_tag_follows_its_content(site):
    tags = []
    async with talking_to(directory=site) as client:
        for name, content in (("a", b"one"), ("copy", b"one"), ("a", b"two")):
            (site / "new").write_bytes(content)
            os.utime((site / "new").replace(site / name), (WHEN, WHEN))
            tags.append((await client.ask(f"/{name}")).headers["etag"])
    assert tags[0] == tags[1] != tags[2]


async def test_a_listing_honours_conditions(site):
    cases = {
        'If-Match: "x"': 412,
        "If-Match: *": 200,
        "If-None-Match: *": 304,
        'If-None-Match: "x"': 200,
        f"If-Modified-Since: {formatdate(usegmt=True)}": 200,
        f"If-Unmodified-Since: {formatdate(0, usegmt=True)}": 200,
    }
    async with talking_to(directory=site, listings=True) as client:
        for header, status in cases.items():
            assert (await client.ask("/bare/", headers=[header])).status == status, header


@pytest.mark.parametrize("scripts", [".", "..", "up/site"])
async def test_files_that_are_all_scripts_too_are_not_served(site, scripts):
    with pytest.raises(ValueError, match="source"):
        async with serve(directory=site, cgi=site / scripts, port=0):
            pass


async def test_a_secret_is_not_served_under_any_name_even_after_it_is_replaced(site):
    key = site / "key.pem"
    certificate().private_key_and_cert_chain_pem.write_to_path(key)
    (site / "linked").symlink_to("key.pem")
    (site / "hard").hardlink_to(key)
    options = {"tls": net.server_context(key), "hidden": [site / "dir"]}
    async with (
        serving(static(site), **options) as server,
        connected(server, tls=client_tls()) as client,
    ):
        for path in ("/key.pem", "/linked", "/hard", "/dir/", "/bare/there/index.html"):
            assert (await client.ask(path)).status == 404
        key.rename(site / "old.pem")
        key.write_text("the next key")
        for path in ("/key.pem", "/old.pem"):
            assert (await client.ask(path)).status == 404
        assert (await client.ask("/digits.txt")).body == DIGITS


@pytest.mark.parametrize("as_stages", [False, True])
async def test_scripts_stay_hidden_where_the_file_system_ignores_case(site, monkeypatch, as_stages):
    (site / "cgi-bin").mkdir()
    (site / "cgi-bin/x.sh").write_text("secret")
    real_open = os.open

    def open_ignoring_case(path, *arguments, **options):
        folder, slash, name = os.fspath(path).rpartition("/")
        return real_open(folder + slash + name.lower(), *arguments, **options)

    flow = cgi(site / "cgi-bin") | static(site)
    options = {"flow": flow} if as_stages else {"directory": site, "cgi": site / "cgi-bin"}
    async with talking_to(**options) as client:
        monkeypatch.setattr(os, "open", open_ignoring_case)
        assert (await client.ask("/BARE/FILE")).body == b"file"
        assert (await client.ask("/CGI-BIN/x.sh")).status == 404


async def test_a_name_that_is_not_utf_8_is_listed_redirected_and_served(site):
    folder = site / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "menu").write_bytes(b"tea")
    async with talking_to(directory=site, listings=True, root_path="/é") as client:
        assert (await client.ask("/caf%E9")).headers["location"] == "/%C3%A9/caf%E9/"
        assert b"menu" in (await client.ask("/caf%E9/")).body
        assert (await client.ask("/caf%E9/menu")).body == b"tea"
        assert (await client.ask("/caf%E8/menu")).status == 404
