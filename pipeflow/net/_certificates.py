"""A server's TLS settings, and the certificate in them."""

import os
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path

File = str | os.PathLike[str]

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_VERSION_TAG = 0xA0


def server_context(
    cert: File,
    key: File | None = None,
    *,
    password: str | None = None,
    ca_certs: File | None = None,
    cert_reqs: ssl.VerifyMode | None = None,
    ciphers: str | None = None,
) -> ssl.SSLContext:
    """A server's TLS settings, from PEM files. Raises `OSError`, naming what is wrong.

    With `ca_certs`, a client must show a certificate from one of those authorities, unless
    `cert_reqs` says otherwise. `ciphers` is an OpenSSL cipher list, for TLS 1.2. The context's
    `loaded_from` lists the files' paths, so that a server of files can keep them back.
    """
    if cert_reqs and ca_certs is None:
        raise ValueError("clients' certificates cannot be checked without ca_certs")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate = Certificate(context, cert, key, password)
    if ca_certs is not None:
        try:
            context.load_verify_locations(ca_certs)
        except OSError as error:
            reason = (
                "it has no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            )
            raise OSError(f"cannot load the authorities in {ca_certs}: {reason}") from error
        context.verify_mode = ssl.CERT_REQUIRED if cert_reqs is None else cert_reqs
    if ciphers is not None:
        try:
            context.set_ciphers(ciphers)
        except ssl.SSLError as error:
            raise OSError(f'"{ciphers}" names no cipher of TLS 1.2 that OpenSSL has') from error
    loaded_from = [os.path.abspath(path) for path in (cert, key) if path]
    vars(context).update(certificate=certificate, loaded_from=loaded_from)
    return context


class Certificate:
    """The certificate of a `server_context`. `Certificate.of(context)` finds it.

    Attributes:
        path: Its file.
        pem: The server's own certificate, without the rest of the chain.
        expires: When it does, in seconds since 1970.
    """

    def __init__(
        self, context: ssl.SSLContext, cert: File, key: File | None, password: str | None
    ) -> None:
        self.path = os.path.abspath(cert)
        self._key = key and os.path.abspath(key)
        self._context, self._password = context, password
        self.reload()

    @staticmethod
    def of(context: ssl.SSLContext | None) -> "Certificate | None":
        """None for a context that was made in another way."""
        return getattr(context, "certificate", None)

    def reload(self) -> None:
        """Read the files again, for the handshakes to come. On `OSError`, the old one stays."""
        try:
            # A failure would leave a context with the new certificate and no key, so try it first.
            for context in ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._context:
                # With no password given, OpenSSL would stop to prompt for one.
                context.load_cert_chain(self.path, self._key, password=self._password or "")
            found = _PEM.search(Path(self.path).read_text("latin-1"))
        except OSError as error:
            files = f"{self.path} and key {self._key}" if self._key else f"and key in {self.path}"
            raise OSError(f"cannot load the certificate {files}: {self._cause(error)}") from error
        der = found and ssl.PEM_cert_to_DER_cert(found[0])
        self.pem = ssl.DER_cert_to_PEM_cert(der) if der else None
        self.expires = _not_after(der) if der else None

    def _cause(self, error: OSError) -> str | None:
        if not isinstance(error, ssl.SSLError):
            return error.strerror
        if self._password:
            return "not a matching PEM pair, or the wrong password"
        return "not a matching PEM pair, or the key needs a password"


def _not_after(der: bytes) -> float:
    """RFC 5280, section 4.1. The `ssl` module reads only a peer's certificate."""
    (_, certificate), *_ = _elements(der)
    (_, signed), *_ = _elements(certificate)
    fields = [content for tag, content in _elements(signed) if tag != _VERSION_TAG]
    _serial, _algorithm, _issuer, validity, *_ = fields
    time = _elements(validity)[1][1].decode()
    if len(time) == len("YYMMDDhhmmssZ"):
        time = ("19" if time >= "50" else "20") + time
    return datetime.strptime(time, "%Y%m%d%H%M%SZ").replace(tzinfo=UTC).timestamp()


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and content of each element in a row of them."""
    elements = []
    while der:
        start, size = 2, der[1]
        if size & 0x80:
            start += size & 0x7F
            size = int.from_bytes(der[2:start])
        elements.append((der[0], der[start : start + size]))
        der = der[start + size :]
    return elements
