"""A comment, an idle string or a variable's name never changes a verdict."""

import ast
import io
import json
import random
import tokenize
from pathlib import Path

import pytest
from support import ROOT, RUNNER_EXAMPLES, python

GOLDEN = Path(__file__).parent / "golden"
#: What a search of the text would mistake for evidence.
PHRASES = ["float('nan')", "-inf on purpose", "w.data[0] = 1", "torch.where(", "fill_value", "NaN"]
NAMES = ["nan", "inf", "neg_inf", "where", "prefill_ids", "tensor", "isnan", "nan_count", "select"]


def variables_of(tree):
    """Those that the file binds itself, and that nothing refers to by a keyword or in a string."""
    bound, pinned = set(), {"self", "_"}
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                bound.add(name)
            case ast.keyword(arg=name) | ast.Attribute(attr=name) | ast.FunctionDef(name=name):
                pinned.add(name)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                pinned.update(names)
            case ast.JoinedStr():
                pinned.update(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return sorted(bound - pinned)


def reworded(text, generator):
    """The same program on the same lines."""
    tree = ast.parse(text)
    taken = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    variables = variables_of(tree)
    generator.shuffle(variables)
    fresh = [f"{name}{suffix}" for suffix in ["", *range(len(variables))] for name in NAMES]
    new_names = dict(zip(variables, [name for name in fresh if name not in taken], strict=False))

    edits = []  # line, first column, last column, new text
    for node in ast.walk(tree):
        name = getattr(node, "id", None) or (isinstance(node, ast.arg) and node.arg)
        if name in new_names:
            edits.append(
                (node.lineno, node.col_offset, node.col_offset + len(name), new_names[name])
            )
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.Return):
            end = node.end_col_offset
            edits.append((node.end_lineno, end, end, f"; {generator.choice(PHRASES)!r}"))
    lines = text.encode().splitlines()
    for line, first, last, new in sorted(edits, reverse=True):
        lines[line - 1] = lines[line - 1][:first] + new.encode() + lines[line - 1][last:]
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type in (tokenize.NEWLINE, tokenize.NL):
            lines[token.start[0] - 1] += f"  # {generator.choice(PHRASES)}".encode()
    return b"\n".join(lines).decode() + "\n", new_names


def verdict(report):
    culprit = report["culprit"] or {}
    return {
        "kind": report["kind"],
        "culprit": [culprit.get(key) for key in ("line", "function", "op", "position")],
        "trail": [(step["line"], step["op"]) for step in report["trail"]],
        "has a hint": report["hint"] is not None,
    }


#: Each takes long, and shows no sort of verdict that another does not.
SLOW = ("watch_long_run", "gpt2_penalty", "jax_diffrax", "jax_flax")


@pytest.mark.parametrize("name", [name for name in RUNNER_EXAMPLES if name not in SLOW])
def test_the_verdict_survives_comments_strings_and_other_names(name, tmp_path):
    text, new_names = reworded((ROOT / "examples" / f"{name}.py").read_text(), random.Random(name))
    assert new_names
    script, path = tmp_path / f"{name}.py", tmp_path / "report.json"
    script.write_text(text)
    run = python("-m", "gradpdb", "--report", path, *RUNNER_EXAMPLES[name], script, cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    pinned = json.loads((GOLDEN / f"{name}.json").read_text())
    assert verdict(json.loads(path.read_text())) == verdict(pinned)
