"""The options that every server's command has."""

import re
import ssl
from typing import Any

import click

from .. import net
from .loading import import_option
from .operating_options import FILE, OPERATING_OPTIONS, PORT
from .repeats import option_once

_COUNT = click.IntRange(1, 1_000_000)
_CERT_REQS = {
    name: ssl.VerifyMode(n)
    for n, word in enumerate(["none", "optional", "required"])
    for name in (word, str(n))
}


def _processes(context: click.Context, option: click.Parameter, text: str | None) -> object:
    if text in (None, "auto"):
        return text
    return _COUNT(text, option, context)


def _parse_mode(_context: object, _option: object, text: str | None) -> int | None:
    if text is not None and not re.fullmatch("(0o?)?[0-7]{3}", text):
        raise click.BadParameter(f'expected three octal digits, such as 660, but found "{text}"')
    return None if text is None else int(text, 8)


def _parse_endpoints(_context: object, _option: object, texts: list[str]) -> object:
    try:
        return net.Endpoint.parse_all(texts)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def listener_options(port: int) -> list[Any]:
    return [
        click.option(
            "--listen",
            multiple=True,
            metavar="HOST:PORT[,tls][,proxy]",
            callback=_parse_endpoints,
            help="Listen here, or on unix:PATH or fd:N; repeatable. HTTP also has ,redirect.",
        ),
        option_once("--host", default="127.0.0.1", help="Address to listen on; :: is all."),
        option_once("--port", default=port, type=PORT, help="0 picks a free one."),
        option_once("--uds", metavar="PATH", help="Listen on this Unix socket instead."),
        click.option(
            "--uds-mode", metavar="MODE", callback=_parse_mode, help="Its permissions, such as 660."
        ),
        option_once("--fd", type=click.IntRange(0), help="Use this inherited socket instead."),
        option_once("--ssl-certfile", type=FILE, help="Certificate chain for TLS, in PEM."),
        option_once("--ssl-keyfile", type=FILE, help="Its key, if in another file."),
        click.option("--ssl-keyfile-password", help="If the key has one. Prefer its variable."),
        option_once("--ssl-ca-certs", type=FILE, help="The authorities of clients' certificates."),
        click.option(
            "--ssl-cert-reqs",
            type=click.Choice(_CERT_REQS, case_sensitive=False),
            metavar="[none|optional|required]",
            callback=lambda _context, _option, word: _CERT_REQS.get(word),
            show_default="required, with --ssl-ca-certs",
            help="Whether a client must show a certificate; or 0, 1 or 2.",
        ),
        click.option("--ssl-ciphers", metavar="LIST", help="OpenSSL's ciphers, for TLS 1.2."),
        click.option(
            "--max-connections",
            default=net.MAX_CONNECTIONS,
            type=_COUNT,
            help="Refuse clients past this many, in each worker.",
        ),
        click.option(
            "--limit-max-requests",
            type=click.IntRange(1),
            help="Replace a worker after this many HTTP requests, or else connections.",
        ),
        click.option(
            "--limit-max-requests-jitter",
            type=click.IntRange(0),
            show_default="a tenth of the limit",
            help="Add up to this many for each worker, so that they are not replaced together.",
        ),
    ]


SERVER_OPTIONS = [
    click.option(
        "--processes",
        callback=_processes,
        metavar="N|auto",
        help="Pipeline segments working at once, in each worker. auto finds the number as it runs.",
    ),
    *OPERATING_OPTIONS,
    import_option,
]
