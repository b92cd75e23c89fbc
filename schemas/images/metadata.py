"""Remove metadata from JPEG, PNG and WebP files without re-encoding their pixels.

Each function keeps an allowlist of what decoders need, so unknown vendor data is removed too. The input is a file
that Pillow has decoded; a truncated or malformed tail is not an error.
"""

import re
from collections.abc import Iterator

# A marker, as opposed to a stuffed zero, a restart marker or a fill byte in entropy-coded data.
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
APP0, APP2, APP14, COMMENT, START_OF_SCAN, END_OF_IMAGE = 0xE0, 0xE2, 0xEE, 0xFE, 0xDA, 0xD9
PNG_CHUNKS = frozenset(b"IHDR PLTE IDAT IEND tRNS gAMA cHRM sRGB iCCP cICP sBIT bKGD pHYs acTL fcTL fdAT".split())
WEBP_CHUNKS = frozenset({b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ICCP", b"ANIM", b"ANMF"})
WEBP_METADATA_FLAGS = 0x08 | 0x04  # the VP8X bits that announce an EXIF and an XMP chunk


def strip_metadata(data: bytes, suffix: str) -> bytes:
    """Return the `jpg`, `png` or `webp` file `data` without EXIF, XMP, IPTC, C2PA, comments or appended data."""
    return b"".join({"jpg": _filter_jpeg, "png": _filter_png, "webp": _filter_webp}[suffix](data))


def _filter_jpeg(data: bytes) -> Iterator[bytes]:
    """Stop at the first end-of-image marker: MPF secondary images and motion-photo videos follow it."""
    yield data[:2]
    offset, in_scan = 2, False
    while match := JPEG_MARKER.search(data, offset):
        start, marker = match.start(), match[0][1]
        if in_scan:
            yield data[offset:start]
        if marker == END_OF_IMAGE:
            yield match[0]
            return
        offset = start + 2 + max(int.from_bytes(data[start + 2 : start + 4]), 2)
        in_scan = marker == START_OF_SCAN
        yield _filter_jpeg_segment(marker, data[start:offset])
    if in_scan:
        yield data[offset:]


def _filter_jpeg_segment(marker: int, segment: bytes) -> bytes:
    payload = segment[4:]
    if marker == APP0 and payload.startswith(b"JFIF\0") and len(payload) >= 14:  # it selects the YCbCr color space
        return b"\xff\xe0\x00\x10" + payload[:12] + b"\0\0"  # with a 0x0 thumbnail
    if marker == APP14 and payload.startswith(b"Adobe") and len(payload) >= 12:  # it states the color transform
        return b"\xff\xee\x00\x0e" + payload[:12]
    if marker == APP2 and payload.startswith(b"ICC_PROFILE\0"):
        return segment
    return b"" if APP0 <= marker <= COMMENT else segment


def _filter_png(data: bytes) -> Iterator[bytes]:
    yield data[:8]
    offset, chunk_type = 8, b""
    while offset < len(data) and chunk_type != b"IEND":
        chunk_type, end = data[offset + 4 : offset + 8], offset + 12 + int.from_bytes(data[offset : offset + 4])
        if chunk_type in PNG_CHUNKS:
            yield data[offset:end]
        offset = end


def _filter_webp(data: bytes) -> list[bytes]:
    chunks, offset = [b"WEBP"], 12
    riff_end = min(8 + int.from_bytes(data[4:8], "little"), len(data))
    while offset < riff_end:
        chunk_type, size = data[offset : offset + 4], int.from_bytes(data[offset + 4 : offset + 8], "little")
        chunk = data[offset : offset + 8 + size + size % 2]
        if chunk_type == b"VP8X" and len(chunk) > 8:
            chunk = chunk[:8] + bytes([chunk[8] & ~WEBP_METADATA_FLAGS]) + chunk[9:]
        if chunk_type in WEBP_CHUNKS:
            chunks.append(chunk)
        offset += len(chunk)
    return [b"RIFF", sum(map(len, chunks)).to_bytes(4, "little"), *chunks]
