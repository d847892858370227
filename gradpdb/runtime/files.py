"""Write a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from . import signals


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has ended well."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
        with open(target, "wb") as device:
            yield device
        return
    scratch = target.with_name(f".gradpdb-{uuid.uuid4().hex}.tmp")

    def remove_scratch() -> None:
        with suppress(OSError):
            scratch.unlink()

    with signals.before_ending(remove_scratch):
        try:
            with open(scratch, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, target)
        finally:
            remove_scratch()
