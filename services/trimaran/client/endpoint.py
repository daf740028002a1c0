"""Where a server is, and the credentials for it."""

import re
import ssl
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, urlsplit

from trimaran.model.errors import ServingError, invalid, unavailable
from trimaran.wire import addresses

TOKEN_VARIABLE = "TRIMARAN_TOKEN"
TOKEN_ADVICE = f"give a token that may do this with --token-file or ${TOKEN_VARIABLE}"

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Tls:
    ca_file: str | None = None  # None: the system's authorities
    cert_file: str | None = None
    key_file: str | None = None
    option_names: tuple[str, str, str] = ("--tls-ca", "--tls-cert", "--tls-key")  # of those three, for errors

    def context(self, protocol: str = "http/1.1") -> ssl.SSLContext:
        ca, cert, key = self.option_names
        if self.key_file and not self.cert_file:
            raise invalid(f"{key} needs its certificate in {cert}")
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise invalid(f"{ca}: '{self.ca_file}' is not a readable PEM certificate ({error})") from error
        try:
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise invalid(
                f"{cert} and {key} must be a PEM certificate and its key, with no password ({error})"
            ) from error
        context.set_alpn_protocols([protocol])
        return context


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    prefix: str = ""  # of every HTTP path
    tls: Tls | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)  # names in lower case; they may hold a token
    timeout_s: float = 60

    @classmethod
    def parse(
        cls, url: str, tls: Tls | None = None, headers: dict[str, str] | None = None, timeout_s: float = 60
    ) -> Self:
        """A URL with no scheme is plain, unless `tls` is given."""
        try:
            parts = urlsplit(url if "://" in url else f"{'https' if tls else 'http'}://{url}")
            default_port = _DEFAULT_PORTS[parts.scheme]
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port or default_port
            if not host or not host.isprintable() or " " in host:
                raise ValueError
        except (KeyError, ValueError) as error:
            raise invalid(f"--url must look like localhost:8000 or https://example.com, not {url!r}") from error
        if parts.username is not None:
            raise invalid("--url cannot hold a user or a password; use --token-file or --header")
        if tls and parts.scheme == "http":
            raise invalid("the --tls-* options need a --url that starts with https://")
        tls = (tls or Tls()) if parts.scheme == "https" else None
        return cls(host, port, quote(parts.path.rstrip("/"), safe="/%"), tls, headers or {}, timeout_s)

    @property
    def authority(self) -> str:
        return addresses.join(self.host, self.port)

    def unreachable(self, error: Exception, protocol: str = "HTTP") -> ServingError:
        if isinstance(error, TimeoutError):
            return unavailable(f"{self} did not answer in time; raise --timeout to wait longer")
        if isinstance(error, ssl.SSLCertVerificationError):
            return self.untrusted(error.verify_message)
        return unavailable(
            f"no answer from {self} ({getattr(error, 'strerror', None) or error}); "
            f"start a server with `trimaran serve`, or give its {protocol} address with --url"
        )

    def untrusted(self, reason: str) -> ServingError:
        return unavailable(f"{self} is not trusted ({reason}); name its authority with --tls-ca")

    def not_a_server(self) -> ServingError:
        return invalid(f"{self} did not answer as an inference server does; --url needs its HTTP port, not gRPC")

    def __str__(self) -> str:
        return f"{'https://' if self.tls else ''}{self.authority}{self.prefix}"


@dataclass(frozen=True)
class Target:
    """A model on a server."""

    endpoint: Endpoint
    model: str
    version: str = ""  # empty: the server chooses

    @property
    def path(self) -> str:
        model, version = (quote(each, safe="", errors="surrogateescape") for each in (self.model, self.version))
        return f"/v2/models/{model}/versions/{version}" if version else f"/v2/models/{model}"


def bearer_header(text: str, source: str) -> dict[str, str]:
    """From a token as a user has saved it in `source`."""
    if not (match := re.fullmatch(r"(?i)\s*(?:bearer +)?([!-~]+)\s*", text)):
        raise invalid(f"{source} must hold one token, and nothing else")
    return {"authorization": f"Bearer {match[1]}"}
