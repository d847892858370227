"""What credentials, and the names that they go by, look like in text."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

MARK = "<secret>"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SERVICES = (
    "api|access|auth|secret|private|client|app|license|admin|service|account|hf|huggingface|face"
    "|hub|wandb|comet|neptune|mlflow|kaggle|openai|anthropic|claude|gemini|cohere|mistral|groq"
    "|aws|azure|gcp|gcs|google|github|gh|gitlab|ci|pypi|npm|slack|discord|telegram|stripe|vault"
    "|databricks|jupyter|deploy|ssh|ssl|tls|pgp|gpg|rsa"
)
_SECRET_NAME = re.compile(
    r"pass ?(word|wd|phrase)|\b(secrets?|credentials?|creds|authorization|bearer|jwt)\b"
    r"|\w (pwd|pw)\b|\b(db|smtp|user|admin|root|mysql|pg|redis|ftp) pass\b|^(auth|pw|cookies?)$"
    rf"|\b({_SERVICES}) ?(key|token)s?\b|\b(encryption|signing|master|subscription) ?keys?\b"
    r"|\b(refresh|session|oauth|bot|csrf|sas|security|login|webhook) ?token\b"
)
#: `password_file` and `api_key_env` say where a secret is, and are none.
_ABOUT = re.compile(r" (name|file|path|dir|env|var|type|len|length|prompt|field|format|pattern)$")
MAY_NAME = re.compile(r"(?i)pass|pw|secret|cred|auth|bearer|jwt|cookie|key|token")

_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-*+"
    r"(?:[A-Za-z0-9+/=\s:,]|\\[nr]|-(?!----))*+(?:-----END [A-Z ]{0,50}-----)?"
    r"|(?<![A-Za-z0-9_-])(?:"
    r"(?:hf|api_org|gh[pousr]|npm|gsk|r8)_[A-Za-z0-9]{20,}"
    r"|(?:github_pat_|wandb_v1_|glpat-|pypi-Ag|xox[a-z]-|xapp-|ya29\.|AIza)[\w-]{16,}"
    r"|sk-(?:(?:proj|ant|live|test|or|svcacct|admin)-[\w-]{8,}|[A-Za-z0-9]{16,}[\w-]*)"
    r"|[sr]k_(?:live|test)_\w{10,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,}+\.[\w-]{8,}+(?:\.[\w-]*)?"
    r")"
)
#: Each keeps its first group and loses the rest.
_AFTER = (
    re.compile(r"(://[^\s/:@'\"]{0,200}:)(?!\{)[^\s/'\"]{1,500}(?=@)"),
    re.compile(r"(\b[Bb]earer )(?=[a-z]*+[\w.~+/=-])[\w.~+/=-]{8,}"),
    re.compile(r"(\bBasic )(?=[A-Za-z]*+[0-9+=])[A-Za-z0-9+/=]{12,}"),
    re.compile(r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]+"),
    re.compile(r"(?i)([?&](?:token|key|sig|signature|x-amz-signature)=)(?!\{)[\w%.~+/=-]{8,}"),
)
_NAME = r"(?<![\w-])(?P<name>[\w-]{2,80}+)"
# A summary may have cut the string short of its closing quote.
_QUOTED = r"""[rbuRBU]{0,2}(?:'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?)"""
LITERAL = re.compile(_QUOTED)
_NAMED_LITERAL = re.compile(
    rf"""{_NAME}(?:['"]\]?\s*+(?:[:,]|[=!]?=)\s*+(?:default\s*=\s*)?"""
    rf"""|\s*+(?::[\w .|\[\]]{{1,40}}=|[:=!]?=|:)\s*+)"""
    rf"""(?=(?P<value>(?:{_QUOTED})++|[\[({{](?:{_QUOTED}|[\s\d,:\[({{])*+))"""
)
_NAMED_WORD = re.compile(
    rf"{_NAME}(?P<joint>=|: | )(?=(?P<value>[^\s'\"&;,()\[\]{{}}<=]++)(?P<next>.?))"
)


@lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    words = " ".join(_WORDS.findall(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _ABOUT.search(words)


def is_secret_name(name: Any) -> bool:
    if not issubclass(type(name), str):
        return False
    text = str.__getitem__(name, slice(100))
    return bool(MAY_NAME.search(text)) and _is_secret_name(text)


def scrub(text: str) -> str:
    """The text without what looks like a credential, with as many lines as it had."""
    text = _SHAPES.sub(lambda found: MARK + "\n" * found[0].count("\n"), text)
    for pattern in _AFTER:
        text = pattern.sub(rf"\g<1>{MARK}", text)
    if MAY_NAME.search(text):
        text = splice(text, named_literals(text))
        text = splice(text, _named_words(text))
    return text


def named_literals(text: str) -> Iterator[tuple[int, int]]:
    """Where the quoted values of secret names are, as in `password = "..."`."""
    for match in _NAMED_LITERAL.finditer(text):
        if is_secret_name(match["name"]):
            start, end = match.span("value")
            for literal in LITERAL.finditer(text, start, end):
                is_key = text[literal.end() : literal.end() + 1] == ":" and text[start] == "{"
                if len(literal[0]) > 2 and not is_key:
                    yield literal.span()


def _named_words(text: str) -> Iterator[tuple[int, int]]:
    """Where the bare values are, as in `password=...` and `--api-key ...`. Code is left alone."""
    for match in _NAMED_WORD.finditer(text):
        name, joint, value = match["name"], match["joint"], match["value"]
        if (joint == " " and not name.startswith("--")) or not is_secret_name(name):
            continue
        is_name = value.replace(".", "_").isidentifier()
        called = is_name and match["next"] in (",", ")", "(", "[")
        annotated = joint == ": " and is_name and value.replace(".", "").isalpha()
        prefix = match["next"] in ("'", '"') and value.lower() in ("f", "b", "r")
        if not (called or annotated or prefix):
            yield match.span("value")


def splice(text: str, spans: Iterator[tuple[int, int]]) -> str:
    parts, position = [], 0
    for start, end in spans:
        if start >= position:
            quote = text[end - 1] if text[end - 1] in "'\"" else ""
            parts += [text[position:start], quote, MARK, quote]
            position = end
    return "".join(parts) + text[position:]
