"""Checks the sizes that a container states, where FFmpeg would trust them or ignore them."""

import re
import struct
from typing import IO

from stoker.audio.limits import refusal

MAX_TRAILER_BYTES = 4096
_MAX_OGG_PAGE_BYTES = 65_307
_MAX_MP4_INDEX_BYTES = 64 << 20
# A sample table's common size and its count. FFmpeg itself refuses a count that is too large for this pattern.
_MP4_SAMPLE_TABLE = re.compile(rb"stsz(?=....(....[\x00-\x05]...))", re.DOTALL)


def read_at(file: IO[bytes], position: int, size: int) -> bytes:
    try:
        file.seek(position)
        return file.read(size)
    except (OSError, ValueError) as error:
        cause = "it was closed before the transcript was complete" if file.closed else error
        raise refusal(f"cannot be read: {cause}") from None


def check_sizes(file: IO[bytes], size: int) -> None:
    header = read_at(file, 0, 28)
    if header[:4] in (b"RIFF", b"RF64") and header[8:12] == b"WAVE":
        _check_wav(file, size, 8 + int.from_bytes(header[4:8] if header[:4] == b"RIFF" else header[20:28], "little"))
    elif header[:4] == b"OggS":
        _check_ogg(file, size)
    elif header[4:8] in (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide"):
        _check_mp4(file, size)


def _check_wav(file: IO[bytes], size: int, stated: int) -> None:
    # A program that streams a WAV file states the size of an empty one, or about the largest possible.
    if stated < 100 or any(abs(stated - largest) <= 1 << 17 for largest in (1 << 31, 1 << 32, 1 << 64)):
        return
    if stated > size + 44:  # Some programs count the header twice.
        raise refusal(f"is cut off: it has {size:,} of the {stated:,} bytes that it states")
    rest = read_at(file, stated, MAX_TRAILER_BYTES).lstrip(b"\0")
    if size - stated > MAX_TRAILER_BYTES and rest and not rest.startswith((b"ID3", b"APETAGEX", b"id3 ", b"LIST")):
        raise refusal(f"is damaged: it has {size:,} bytes, but states that it ends after {stated:,}")


def _check_ogg(file: IO[bytes], size: int) -> None:
    """An Ogg file states no length, and some recorders never mark its last page. But that page must be whole."""
    tail = read_at(file, max(size - _MAX_OGG_PAGE_BYTES, 0), _MAX_OGG_PAGE_BYTES)
    page = tail[max(tail.rfind(b"OggS\0"), 0) :]
    if len(page) < 27 or not 0 <= len(page) - 27 - page[26] - sum(page[27 : 27 + page[26]]) <= MAX_TRAILER_BYTES:
        raise refusal("is damaged or cut off: it does not end with a whole Ogg page")


def _check_mp4(file: IO[bytes], size: int) -> None:
    """FFmpeg takes about 36 bytes for each sample that the index states, so one wrong count could take gigabytes.

    A crafted file can state its samples in other ways, which this does not check.
    """
    position, stated, is_fragmented = 0, 0, False
    while position + 16 <= size:
        length, kind, long_length = struct.unpack(">I4sQ", read_at(file, position, 16))
        is_fragmented |= kind == b"moof"
        if is_fragmented and not kind.isalnum() and size - position > MAX_TRAILER_BYTES:  # FFmpeg would just stop here.
            raise refusal(f"is damaged after {position:,} of its {size:,} bytes")
        length = min(long_length if length == 1 else length or size, size - position)
        if length < 8:
            break
        if kind != b"mdat":
            for table in _MP4_SAMPLE_TABLE.findall(read_at(file, position, min(length, _MAX_MP4_INDEX_BYTES))):
                sample_size, count = struct.unpack(">II", table)
                stated += sample_size * count
        position += length
    if stated > size:
        raise refusal(f"is damaged or cut off: it has {size:,} bytes, but its index states {stated:,}")
