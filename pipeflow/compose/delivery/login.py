"""Where a broker is, and how to get in, from a URL that no error may quote."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from .policy import BrokerError

_TLS_OPTIONS: Final = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True, repr=False)
class Login:
    """What a broker's URL says. It shows as its address alone, without the password."""

    scheme: str
    host: str
    port: int
    path: str
    user: str | None
    password: str | None
    encrypted: bool
    context: ssl.SSLContext | None
    error: type[BrokerError]
    options: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        url: str,
        context: ssl.SSLContext | None,
        *,
        ports: dict[str, int],
        options: Sequence[str],
        error: type[BrokerError],
    ) -> "Login":
        """`ports` has the plain scheme, the one for TLS, and perhaps `unix`, each with its port.

        Raises `ValueError`, which quotes nothing: any part of a bad URL may be the password.
        """
        parts: SplitResult | None
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            parts = port = None  # and raise outside, so that the first error is not chained
        if parts is None or parts.fragment or "@" in parts.query:
            raise ValueError("the URL is malformed; in a password, percent-encode / ? # [ ] and |")
        plain, secure, *unix = ports
        if parts.scheme not in ports or bool(parts.hostname) == (parts.scheme in unix):
            also = ", or unix:///PATH" if unix else ""
            raise ValueError(f"the URL must be {plain}://HOST, or {secure}://HOST for TLS{also}")
        given = dict(parse_qsl(parts.query, keep_blank_values=True))
        known = *options, "password_file", *_TLS_OPTIONS
        if not (given.keys() <= set(known) and all(given.values())):
            raise ValueError(f"the options of a URL are {', '.join(known)}, each with a value")
        if parts.scheme != secure and (context is not None or given.keys() & _TLS_OPTIONS):
            raise ValueError(f"TLS settings need a URL that begins with {secure}://")
        if context is not None and given.keys() & _TLS_OPTIONS:
            raise ValueError("give either tls= or the URL's ssl options")
        if "ssl_keyfile" in given and "ssl_certfile" not in given:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        if parts.password and "password_file" in given:
            raise ValueError("give either a password or a password_file")
        if parts.username and parts.password is None and "password_file" not in given:
            raise ValueError("the URL has a user but no password; a colon goes before a password")
        return cls(
            scheme=parts.scheme,
            host=parts.hostname or "",
            port=ports[parts.scheme] if port is None else port,
            path=unquote(parts.path),
            user=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
            encrypted=parts.scheme == secure,
            context=context,
            error=error,
            options=given,
        )

    def __repr__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if host else self.path

    def read_password(self) -> str | None:
        """Read for each connection, as the certificates are, so that they can be replaced."""
        file = self.options.get("password_file")
        if file is None:
            return self.password
        try:
            password = Path(file).read_text(encoding="utf-8-sig").partition("\n")[0]
        except OSError as error:
            raise self.error(f"cannot read {file}: {error.strerror}") from None
        except UnicodeDecodeError:
            password = ""
        if not password:
            raise self.error(f"{file} must have a password, in UTF-8, on its first line")
        return password

    def load_tls(self) -> ssl.SSLContext | None:
        """A context that checks the certificate and its name, or None for a plain connection."""
        if self.context is not None or not self.encrypted:
            return self.context
        authorities, certificate, key = map(self.options.get, _TLS_OPTIONS)
        try:
            context = ssl.create_default_context(cafile=authorities)
            if certificate is not None:
                context.load_cert_chain(certificate, key, password="")  # never prompt for one
        except OSError as error:
            files = " or ".join(filter(None, (authorities, certificate, key)))
            raise self.error(f"cannot load {files}: {error.strerror}") from None
        return context
