"""How a link over TCP opens, with no I/O: each side gives its version, and proves that it knows the secret.

Every step has a fixed, small size. The side that dialled proves itself first, so an outsider learns nothing.
"""

import os
import struct
from collections.abc import Generator
from hmac import compare_digest

from trimaran.wire.messages import LINK_VERSION
from trimaran.wire.security.credentials import Credentials

TIMEOUT_S = 5

_MAGIC = b"trimaran"
_CHALLENGE_BYTES = _PROOF_BYTES = 32
_OPENING = struct.Struct(f"<{len(_MAGIC)}sI{_CHALLENGE_BYTES}s")
_REFUSAL = bytes(_PROOF_BYTES)

# Yields what to send, and how many bytes it must then be given.
Handshake = Generator[tuple[bytes, int], bytes, None]


class HandshakeError(ConnectionError):
    """The peer is there, and is not one of us."""


def as_dialler(credentials: Credentials) -> Handshake:
    ours = _opening()
    theirs = yield ours, _OPENING.size
    _check(theirs)
    proof = yield credentials.sign(b"dialler", ours, theirs), _PROOF_BYTES
    _verify(proof, credentials.sign(b"listener", ours, theirs))


def as_listener(credentials: Credentials) -> Handshake:
    ours = _opening()
    theirs = yield ours, _OPENING.size
    _check(theirs)
    proof = yield b"", _PROOF_BYTES
    expected = credentials.sign(b"dialler", theirs, ours)
    yield credentials.sign(b"listener", theirs, ours) if compare_digest(proof, expected) else _REFUSAL, 0
    _verify(proof, expected)


def _opening() -> bytes:
    return _OPENING.pack(_MAGIC, LINK_VERSION, os.urandom(_CHALLENGE_BYTES))


def _check(opening: bytes) -> None:
    magic, version, _ = _OPENING.unpack(opening)
    if magic != _MAGIC:
        raise HandshakeError("it does not speak Trimaran's link protocol; check the port, and --cluster-tls-* on both")
    if version != LINK_VERSION:
        raise HandshakeError(f"it speaks link version {version}, not {LINK_VERSION}; run the same release on both")


def _verify(proof: bytes, expected: bytes) -> None:
    if not compare_digest(proof, expected):
        raise HandshakeError("its secret is not ours; give both the same --cluster-secret-file")
