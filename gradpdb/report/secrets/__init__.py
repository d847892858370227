"""Leave credentials out of whatever is written to a file.

A string is a secret by its name (`api_key`), by its shape (`hf_...`), or because it holds the text
of another secret. A plain `key` or `token` is ordinary data in this field.
"""

from .cleaner import (
    ENVIRONMENT,
    Cleaner,
    clean_diagnosis,
    clean_locals,
    clean_text,
    fields_of,
    is_environment,
    names_in,
)
from .patterns import is_secret_name

__all__ = [
    "ENVIRONMENT",
    "Cleaner",
    "clean_diagnosis",
    "clean_locals",
    "clean_text",
    "fields_of",
    "is_environment",
    "is_secret_name",
    "names_in",
]
