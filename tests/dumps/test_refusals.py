"""A file that is no sound dump gets a clear refusal, and a failed save leaves nothing behind."""

import errno
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import EXAMPLES, python, write

from gradpdb.model import ancestry
from gradpdb.report import dump, text
from gradpdb.report.dump import container

KEPT = Path(__file__).with_name("format1.dump")


def refusal(path):
    with pytest.raises(dump.DumpError) as caught:
        dump.load(path)
    assert str(caught.value).startswith(str(path))
    return str(caught.value).removeprefix(str(path))


def test_truncated(path):
    content = KEPT.read_bytes()
    end = container.header_size(content)
    for length in (9, 30, 47, 48, 63, 1000, end - 1, end, end + 1, len(content) - 1):
        path.write_bytes(content[:length])
        assert "is truncated" in refusal(path), length


def test_foreign(path, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    weights = {"w": np.ones(3)}
    others = [b"", b"hello", b'{"format": 1, "kind": "inplace"}', b"PK\x03\x04" + bytes(99)]
    others += [pickle.dumps(Payload()), safetensors.numpy.save(weights)]
    for content in [*others, safetensors.numpy.save(weights, metadata={"format": "pt"})]:
        path.write_bytes(content)
        assert "is not a gradpdb dump" in refusal(path)
    assert not (tmp_path / "ran").exists()
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path)


def test_oversized(path):
    path.write_bytes(KEPT.read_bytes())
    os.truncate(path, 20 * 2**30)  # sparse: reading it would take long
    assert "too large to be a dump: 20480 MiB, and the limit is 128 MiB" in refusal(path)


def test_newer(rewrite):
    path = rewrite(KEPT, lambda document, _: document.update(format=2, frames="all new"))
    assert "format 2, which is newer" in refusal(path) and "upgrade" in refusal(path)


def first_node(document):
    return document["graph"]["nodes"][0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d, t: d.pop("frames"), "no 'frames'"),
        (lambda d, t: d.update(call=[10**6]), "out of range"),
        (lambda d, t: d.update(call=[-1]), "out of range"),
        (lambda d, t: d["trail"].pop(), "differ in length"),
        (lambda d, t: d["diagnosis"].update(summary=3), "should be str"),
        (lambda d, t: d["sources"].append([[10**12, ["x"]]]), "out of range"),
        (lambda d, t: d["values"].append({"float": "x"}), "malformed"),
        (lambda d, t: first_node(d).update(parent=0), "cycle"),
        (lambda d, t: first_node(d).update(inputs=[0]), "cycle"),
        (lambda d, t: d["arrays"][0].update(shape=[10**9]), "shape"),
        (lambda d, t: t.popitem(), "no data"),
        (lambda d, t: t.update({"0": np.full_like(t["0"], 77)}), "checksum"),
    ],
)
def test_inconsistent(rewrite, change, words):
    message = refusal(rewrite(KEPT, change))
    assert "is damaged" in message and words in message


def test_later_additions_are_ignored(rewrite):
    def add(document, tensors):
        document["novel"] = first_node(document)["novel"] = 1
        document["values"] = [{"quaternion": 1}] * len(document["values"])

    assert dump.load(rewrite(KEPT, add)).diagnosis == dump.load(KEPT).diagnosis


def places(value):
    keys = value if type(value) is dict else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_any_change_is_refused_or_harmless(rewrite):
    rng = random.Random(0)
    junk = [None, -1, 0, 1, 10**30, 1.5, True, "", "x", [], [0], [[]], {}, {"array": 0}]

    def change(document, tensors):
        holder, key = rng.choice(list(places(document))[1:])
        holder[key] = rng.choice(junk)

    refused = 0
    for _ in range(200):
        try:
            failure = dump.load(rewrite(KEPT, change))
        except dump.DumpError:
            refused += 1
            continue
        assert "gradpdb" in text.render(failure)
        assert failure.node is None or len(list(ancestry(failure.graph, failure.node))) < 9
    assert 100 < refused < 200


def test_flipped_bytes_are_refused_or_harmless(path):
    rng, content = random.Random(0), KEPT.read_bytes()
    for _ in range(200):
        changed = bytearray(content)
        at = rng.choice([rng.randrange(64), rng.randrange(len(content))])
        changed[at] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        try:
            dump.load(path)
        except dump.DumpError:
            continue
        assert at < container.header_size(content), "a changed array went unnoticed"


def test_opening_reads_no_local_file_and_sends_no_escape_to_the_terminal(rewrite, tmp_path):
    local = write(tmp_path, "PRIVATE = 'local text'\n" * 100, "private.py")

    def change(document, tensors):
        document["diagnosis"]["summary"] = "\x1b[2Jcleared"
        for place in (document["diagnosis"]["culprit"], *document["diagnosis"]["trail"]):
            place["file"] = str(local)
        for frame in document["frames"]:
            frame.update(file=str(local), source=None)

    commands = ["list", "ll", "where", "up", "list 1, 5", "why", "trail", "graph"]
    options = [word for command in commands for word in ("-c", command)]
    page = tmp_path / "page.html"
    for debugger in ("pdb", "auto"):
        path = rewrite(KEPT, change)
        run = python(
            "-m", "gradpdb", "--open", path, "--report", page, "--debugger", debugger, *options
        )
        output = run.stdout + run.stderr + page.read_text()
        assert "cleared" in output and "Traceback" not in run.stderr
        assert "local text" not in output and "\x1b[2J" not in output


def test_the_runner_refuses_in_one_line(path):
    path.write_bytes(KEPT.read_bytes()[:-10])
    run = python("-m", "gradpdb", "--open", path)
    assert run.returncode == 2 and "truncated" in run.stderr and "Traceback" not in run.stderr


def test_a_full_disk_keeps_the_old_file_and_the_diagnosis(path, tmp_path):
    pytest.importorskip("autograd")
    resource = pytest.importorskip("resource")
    path.write_text("the last dump")
    run = python(
        *("-B", "-m", "gradpdb", "--dump", path, EXAMPLES / "autograd_where.py"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert run.returncode == 1
    assert "a gradient became NaN" in run.stderr and os.strerror(errno.EFBIG) in run.stderr
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "the last dump")
