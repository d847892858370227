"""The file itself: a safetensors file whose metadata holds one JSON document."""

import json
import os
import re
import stat
from typing import Any

import numpy as np
import safetensors.numpy

FORMAT = 1
#: No dump is larger, and a larger file is refused unread.
MOST_BYTES = 128 * 2**20
#: Of those, the arrays may take this many, and the header the rest.
MOST_ARRAY_BYTES = 96 * 2**20
MOST_HEADER_BYTES = MOST_BYTES - MOST_ARRAY_BYTES

_KEY = "gradpdb"
#: What follows the eight bytes of the header's length. It lets a broken file be told from a
#: foreign one, and a newer one be recognised whatever else has changed.
_OPENING = b'{"__metadata__":{"gradpdb":"{\\"format\\":'


class DumpError(Exception):
    """A file that cannot be opened as a dump. The message names it and says why."""


class Damaged(Exception):
    """The content contradicts the format or itself."""


def pack(document: dict[str, Any], tensors: dict[str, np.ndarray]) -> bytes:
    text = json.dumps({"format": FORMAT, **document}, separators=(",", ":"), allow_nan=False)
    return safetensors.numpy.save(tensors, metadata={_KEY: text})


def header_size(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def unpack(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    name = os.fspath(path)
    if not stat.S_ISREG(os.stat(path).st_mode):  # reading a pipe or a device might never end
        raise DumpError(f"{name} is not a gradpdb dump: it is not a regular file")
    with open(path, "rb") as file:
        start = file.read(64)
        _check_start(name, start, os.fstat(file.fileno()).st_size)
        content = start + file.read(MOST_BYTES)
    end = header_size(content)
    try:
        header = json.loads(content[8:end])
        document = json.loads(header.pop("__metadata__")[_KEY])
        length = end + max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Damaged("its JSON cannot be read") from None
    if len(content) < length:
        raise _truncated(name, f"{len(content)} of its {length} bytes")
    if document["format"] != FORMAT:
        raise Damaged("it gives two formats")
    try:
        return document, safetensors.numpy.load(content)
    except Exception as error:  # safetensors' own error, or numpy's for a type that it lacks
        raise Damaged(f"its arrays cannot be read ({str(error)[:100]!r})") from None


def _check_start(name: str, start: bytes, size: int) -> None:
    """Refuse what can be refused from the first bytes."""
    if not start:
        raise DumpError(f"{name} is not a gradpdb dump: it is empty")
    opening, rest = start[8 : 8 + len(_OPENING)], start[8 + len(_OPENING) :]
    if not opening or not _OPENING.startswith(opening):
        raise DumpError(f"{name} is not a gradpdb dump; --dump FILE writes one")
    version = re.match(rb"\d+", rest)
    if version and int(version[0]) > FORMAT:
        raise DumpError(
            f"{name} is a dump of format {int(version[0])}, which is newer than this gradpdb "
            f"reads (format {FORMAT}); upgrade gradpdb to open it"
        )
    if size > MOST_BYTES:
        raise DumpError(
            f"{name} is too large to be a dump: {size / 2**20:.0f} MiB, "
            f"and the limit is {MOST_BYTES // 2**20} MiB"
        )
    if header_size(start) > MOST_HEADER_BYTES:
        raise Damaged("its header claims to be larger than the limit")
    if size < max(header_size(start), 64):
        raise _truncated(name, f"{size} bytes, which end inside its header")
    if not version or int(version[0]) != FORMAT:
        raise Damaged("it has no valid format number")


def _truncated(name: str, has: str) -> DumpError:
    return DumpError(f"{name} is truncated: it has {has}; copy it again")
