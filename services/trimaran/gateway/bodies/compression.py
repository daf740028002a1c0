"""gzip and deflate, which HTTP and gRPC both use."""

import zlib

from trimaran.gateway.bodies.encoder import Steps
from trimaran.model.errors import invalid

WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_STEP_BYTES = 256 * 1024


def compress(pieces: Steps, encoding: bytes) -> Steps:
    compressor = zlib.compressobj(level=1, wbits=WINDOW_BITS[encoding])  # higher levels cost far more than they save
    for piece in pieces:
        view = memoryview(piece)
        for start in range(0, len(view) or 1, _STEP_BYTES):
            yield compressor.compress(view[start : start + _STEP_BYTES])
    yield compressor.flush()


def decompress(data: bytes, encoding: bytes, max_bytes: int) -> bytes | None:
    """None if the result would be larger than `max_bytes`. Raises ServingError for data that is corrupt."""
    decompressor = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        result = decompressor.decompress(data, min(max_bytes + 1, 2**62))
    except zlib.error as error:
        raise invalid(f"the request is marked as {encoding.decode()} but does not decompress: {error}") from None
    if len(result) > max_bytes:
        return None
    if not decompressor.eof or decompressor.unused_data:
        raise invalid(f"the request is not one whole {encoding.decode()} stream: it is cut short, or goes on after it")
    return result
