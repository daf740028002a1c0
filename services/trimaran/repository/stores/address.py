"""Triton's forms of a cloud repository's address."""

import re
from typing import NamedTuple

_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"
_BUCKET_AND_PATH = r"(?P<bucket>[\w$][\w.-]*)(?:/(?P<path>[^?]*))?"
_FORMS = {
    "s3": (
        rf"(?:(?P<host>https?://{_HOST}(?::\d+)?|{_HOST}:\d+)/)?{_BUCKET_AND_PATH}",
        "s3://BUCKET/PATH, s3://HOST:PORT/BUCKET/PATH or s3://https://HOST:PORT/BUCKET/PATH",
    ),
    "gs": (_BUCKET_AND_PATH, "gs://BUCKET/PATH"),
    "as": (rf"(?P<host>[\w.-]+)/{_BUCKET_AND_PATH}", "as://ACCOUNT/CONTAINER/PATH"),
}


class Address(NamedTuple):
    scheme: str
    host: str  # S3: an endpoint's URL, or empty for Amazon's. Azure: the account, bare or as a host name
    bucket: str
    path: str  # with no slash at either end


def parse_address(location: str) -> Address | None:
    """None for a folder. Raises ValueError, which does not repeat the address, as a wrong one may hold a secret."""
    scheme, separator, rest = location.partition("://")
    if not separator or not scheme.isalnum():
        return None
    if scheme not in _FORMS:
        raise ValueError(f"there are no {scheme}:// repositories; give a folder, or an s3://, gs:// or as:// address")
    pattern, usage = _FORMS[scheme]
    match = re.fullmatch(pattern, rest)
    parts = [part for part in (match["path"] or "").split("/") if part] if match else []
    if not match or {".", ".."}.intersection(parts) or not rest.isprintable():
        raise ValueError(f"expected {usage}; credentials belong in the environment, not in the address")
    host = match.groupdict().get("host") or ""
    if scheme == "s3" and host and "://" not in host:
        host = f"http://{host}"
    return Address(scheme, host, match["bucket"], "/".join(parts))
