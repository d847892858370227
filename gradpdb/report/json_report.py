"""The diagnosis as a JSON file, for other programs to read."""

import json
import os
from datetime import UTC, datetime

from ..model import Diagnosis
from ..runtime.files import atomic
from .secrets import clean_diagnosis


def write(diagnosis: Diagnosis, path: str | os.PathLike[str]) -> None:
    report = {
        "format": diagnosis.format,
        "generator": "gradpdb",
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        **clean_diagnosis(diagnosis)._to_json(),
    }
    # ASCII, so that it reads the same in every locale and holds any file name.
    text = json.dumps(report, indent=2, ensure_ascii=True) + "\n"
    with atomic(path) as file:
        file.write(text.encode("ascii"))
