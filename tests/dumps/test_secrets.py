import collections
import os
import types

import pytest
from support import python, write

from gradpdb.model import Failure, Frame, Site
from gradpdb.report.secrets import Cleaner, clean_diagnosis, clean_locals, clean_text

# Put together here, so that no scanner takes this file for a leak.
SHAPED = [
    "hf_" + "aB3" * 11,
    "sk-" + "proj-" + "aB3_" * 10,
    "ghp_" + "aB3" * 12,
    "xoxb-" + "123-" * 6,
    "AKIA" + "AB23" * 4,
    "eyJ" + "hbGciOiJI.eyJzdWIiOiIx.c2lnbmF0dXJl",
    "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEow+/\n-----END RSA " + "PRIVATE KEY-----",
]
SECRET_NAMES = ["api_key", "hf_token", "password", "OPENAI_API_KEY", "dbPassword", "apikey"]
SECRET_NAMES += ["client_secret", "AWS_SECRET_ACCESS_KEY", "auth_token", "wandb_key", "db_pwd"]
PLAIN_NAMES = ["key", "token", "keys", "pad_token", "next_token", "rng_key", "hf_tokenizer"]
PLAIN_NAMES += ["forward_pass", "password_file", "author", "cache_key", "secretary", "pwd"]
Login = collections.namedtuple("Login", "user password")


def everywhere(reopen, path, **variables):
    """The text of all that is written: the dump, the JSON report's locals, the picture's."""
    reopen(**variables)
    site = Site((Frame("model.py", 1, "step", locals=variables),))
    diagnosis = Failure.build("torch", "filter", "it failed", culprit=site).diagnosis
    shown = {n: v for n, v in clean_locals(variables).items() if type(v) is not type(os.environ)}
    shown = {n: v for n, v in shown.items() if type(v) is not types.SimpleNamespace}
    return path.read_bytes().decode("latin-1"), repr(clean_diagnosis(diagnosis)), repr(shown)


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_by_name(reopen, path, name):
    variables = {
        name: "opensesame1",
        "nested": [{name: b"opensesame2"}],
        "pairs": [(name, "opensesame3")],
        "config": types.SimpleNamespace(inner=types.SimpleNamespace(**{name: "opensesame4"})),
        "argv": ["train.py", f"--{name}", "opensesame5", f"--{name}=opensesame6"],
        "text": f'{{"{name}": "opensesame7"}}',
        "login": Login("ada", "opensesame8"),
        "credentials": ("ada", "opensesame9"),
        "token": "Using opensesame1 now",
        "step": 17,
    }
    for text in everywhere(reopen, path, **variables):
        assert "opensesame" not in text and "17" in text


@pytest.mark.parametrize("secret", SHAPED)
def test_by_shape(reopen, path, secret):
    variables = {"token": secret, "items": [f"got {secret}."], "table": {secret: 1}}
    for text in everywhere(reopen, path, **variables, long="x " * 85 + secret):
        assert secret[-8:] not in text and secret[4:12] not in text and "MIIE" not in text


def test_ordinary_data_stays(reopen, path):
    variables = {name: f"value of {number}" for number, name in enumerate(PLAIN_NAMES)}
    variables |= {"commit": "0123456789abcdef" * 2 + "01234567", "model": "sk-learn-baseline-run"}
    variables |= {"words": ["password", "reset", "email"], "secret": 42, "api_key": ""}
    assert reopen(**variables) == clean_locals(variables) == variables
    _, report, _ = everywhere(reopen, path, **variables)
    assert all(f"value of {number}" in report for number in range(len(PLAIN_NAMES)))


def test_the_environment(reopen, path, monkeypatch):
    monkeypatch.setenv("CLUSTER", "unshaped-cluster")
    monkeypatch.setenv("MY_TOKEN", "unshaped-value")
    variables = {"env": os.environ, "copies": [{**os.environ, "RANK": "0"}], "raw": os.environb}
    variables |= {"job": types.SimpleNamespace(env=os.environ), "token": "unshaped-value"}
    for text in everywhere(reopen, path, **variables):
        assert "unshaped" not in text
    assert repr(reopen(**variables)["env"]) == "<the environment, left out>"


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "swordfish"',
        "api_key: str = 'swordfish'",
        'connect(host, password="swordfish")',
        'os.environ["HF_TOKEN"] = "swordfish"',
        'os.environ.get("DB_PASSWORD", "swordfish")',
        'parser.add_argument("--api-key", default="swordfish")',
        'url = "postgres://ada:swordfish@db/runs"',
        'url = "https://example.org/data?token=swordfish&x=1"',
        'headers = {"Authorization": "Bearer swordfish"}',
        "# password: swordfish1",
        "login failed with password=swordfish",
    ],
)
def test_a_line_with_a_secret(line):
    assert "swordfish" not in clean_text(line) and "<secret>" in clean_text(line)


@pytest.mark.parametrize(
    "line",
    [
        'key, token = "query", "<pad>"',
        "def connect(password: str, api_key=None):",
        "client = Client(api_key=args.api_key, password=password)",
        'api_key = os.environ["API_KEY"]',
        'url = f"https://{user}:{password}@host"',
    ],
)
def test_a_line_without_one(line):
    assert clean_text(line) == line


def test_a_source_file_keeps_its_line_numbers():
    source = f'''user, password = "é", "swordfish1"
SECRET = (
    "swordfish2"
    "swordfish3"
)
PEM = """{SHAPED[-1]}"""
wandb.login(key="swordfish4")
again = "swordfish1"
last = 1
'''.splitlines(keepends=True)
    cleaned = Cleaner().source(source)
    assert len(cleaned) == len(source) and cleaned[-1] == "last = 1\n"
    assert "swordfish" not in "".join(cleaned) and "MIIE" not in "".join(cleaned)


@pytest.mark.parametrize("piece", ["a", "password=", "password='", "'", "://a:", "eyJ", "secret:["])
def test_long_texts_end(piece):
    assert clean_text(piece * 20_000 + " password='x'").endswith(("'<secret>'", "<secret>'", "x'"))


def test_the_files_of_a_real_run(tmp_path):
    pytest.importorskip("autograd")
    script = f"""
        import os, autograd, autograd.numpy as np
        hf_token = "swordfish1"
        def loss(x, env=os.environ, key="query", token=os.environ["SERVICE_TOKEN"]):
            return np.sum(np.sqrt(x, **dict(password="swordfish2", a="{SHAPED[0]}") and {{}}))
        autograd.grad(loss)(np.zeros(2))
    """
    files = [tmp_path / name for name in ("a.dump", "a.json", "a.html")]
    for report in files[1:]:
        options = ["--dump", files[0], "--report", report, write(tmp_path, script)]
        python("-m", "gradpdb", *options, env={"SERVICE_TOKEN": "swordfish3"})
    for file in files:
        content = file.read_bytes()
        assert b"query" in content, file
        assert b"swordfish" not in content and SHAPED[0].encode() not in content, file
