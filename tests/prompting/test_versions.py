"""Python 3.11, 3.12 and 3.13 differ in `f_locals` and in pdb: the same talk with each."""

from support import PACKAGE, write

LOOP = """
    import warnings
    import autograd.numpy as np
    from autograd import grad

    warnings.simplefilter("ignore")
    scale = 3

    def distance(d, k=2, *rest):
        inputs = [7, 8]
        return np.sqrt(np.sum(d * d)) + k

    def loss(w):
        total = 0.0
        for t in range(50):
            total = total + sum([distance(w - (t - 16.0)) for unused in "a"])
        return total

    for epoch in range(2):
        grad(loss)(np.ones(3) + 0.5 * (1 - epoch))
"""
RUN = ("-m", "gradpdb", "--prompt", "always")


def ask(run):
    return dict(zip(["", *run.commands], run.replies, strict=True))


def test_post_mortem(each_python, piped, tmp_path):
    commands = [
        *("args", "ll", "list", "p [k * i for i in inputs]", "p sum(k * i for i in inputs)"),
        *("(lambda: k * scale)()", "k = 5", "up", "down", "p k", "p sorted(locals())"),
        *("inputs", "inputs[0]", "!!inputs", "p $grad_in[0]", "$saved['ans'] + 1", "p '$node'"),
        *("p epoch", "where", "u", "p t", "help saved", "up -1", "p [e for e in (epoch,)]"),
        *("p [n for n in globals() if 'pdb' in n]", "origin", "d[0]"),
    ]
    run = piped(*RUN, write(tmp_path, LOOP), commands=commands, python=each_python)
    said = ask(run)
    assert said[""].splitlines()[1:] == [
        "-> return np.sqrt(np.sum(d * d)) + k",
        "          ^^^^^^^^^^^^^^^^^^^^^^",
    ]
    assert said["args"] == "d = array([0., 0., 0.])\nk = 2\nrest = ()"
    assert "def distance" in said["ll"] and "def loss" not in said["ll"]
    assert "scale = 3" in said["list"] and "^^^" in said["list"]
    assert said["p [k * i for i in inputs]"] == "[14, 16]"
    assert said["p sum(k * i for i in inputs)"] == "30"
    assert said["(lambda: k * scale)()"] == "6"
    assert said["p k"] == "5"
    assert said["p sorted(locals())"] == "['d', 'inputs', 'k', 'rest']"
    assert said["inputs"].startswith("[7, 8]") and "!!inputs" in said["inputs"]
    assert said["inputs[0]"] == "7"
    assert "1. sum at script.py:10" in said["!!inputs"]
    assert "inf" in said["p $grad_in[0]"] and "1.0" in said["$saved['ans'] + 1"]
    assert said["p '$node'"] == "'$node'"
    assert (said["p epoch"], said["p t"], said["p [e for e in (epoch,)]"]) == ("1", "17", "[1]")
    assert "autograd" not in said["where"] and PACKAGE not in said["where"]
    assert "kept for its backward" in said["help saved"]
    assert said["p [n for n in globals() if 'pdb' in n]"] == "[]"
    assert "0.0" in said["d[0]"]
    assert run.status == 1


def test_commands_come_before_a_pdbrc_can_drop_them(each_python, piped, tmp_path):
    write(tmp_path, "alias twice p 2 * %1\n", ".pdbrc")
    script = write(tmp_path, LOOP)
    run = piped(*RUN, "-c", "p k ;; p scale", script, commands=["twice 21"], python=each_python)
    assert run.replies[0].endswith("\n2\n3") and run.replies[1] == "42"


def test_breakpoint_is_pdb_with_the_graph_commands(each_python, piped, tmp_path):
    script = write(
        tmp_path,
        """
        import autograd.numpy as np
        from autograd import grad

        def helper(x):
            return np.sin(x)

        def f(x, k):
            y = np.exp(x)
            breakpoint(); k += 0
            z = helper(y)
            out = z * k
            return out

        def main():
            name = "old"
            print("result", grad(f)(0.0, 1), name)

        main()
        """,
    )
    # 3.13 stops on the line of the breakpoint, the others on the next.
    commands = [
        *("tbreak 11", "c", "k = 100", "where", "up", "name = 'new'", "down", "goto z", "p x"),
        *("inputs", "next", "p k", "break_node 8", "continue", "p $grad_out", "next-node", "c"),
    ]
    run = piped("-m", "gradpdb", script, commands=commands, python=each_python)
    said = ask(run)
    assert PACKAGE not in said["where"] and "runpy" not in said["where"]
    assert "-> return np.sin(x)" in said["goto z"]
    assert "exp at script.py:8" in said["inputs"]
    assert "-> return out" in said["next"] and said["p k"] == "100"
    assert "Node breakpoint 1" in said["continue"] and "-> y = np.exp(x)" in said["continue"]
    assert "54.03" in said["p $grad_out"]
    assert "leaf x" in said["next-node"]
    assert run.status == 0 and "result 54.03" in run.out


def test_an_assignment_in_a_caller_reaches_the_program(each_python, piped, tmp_path):
    script = write(
        tmp_path,
        """
        def inner():
            breakpoint()
            return 1

        def outer():
            k = 1
            inner()
            print("k is", k)

        outer()
        """,
    )
    commands = ["up", "k = 2", "where", "down", "step", "step", "step", "step", "c"]
    env = {"PYTHONBREAKPOINT": "gradpdb.set_trace"}
    run = piped(script, commands=commands, python=each_python, env=env)
    assert "recording starts here; older nodes have no frames" in run.replies[0]
    assert "k is 2" in run.out and "gradpdb/" not in run.out


def test_the_ordinary_post_mortem(each_python, piped, tmp_path):
    script = write(tmp_path, "import json\ndef f(text):\n    return json.loads(text)\nf('{')\n")
    commands = ["where", "up -1", "down", "p [text for _ in 'a']", "why", "p $_exception.pos"]
    run = piped(*RUN, script, commands=commands, python=each_python)
    opening, where, _, _, text, why, position = run.replies
    assert "decoder.py" in opening and "gradpdb/" not in where
    assert (text, position) == ("['{']", "1") and "no diagnosis" in why


def test_spliced_frames(each_python, piped, tmp_path):
    script = write(
        tmp_path,
        LOOP.replace("    for epoch", "    def main():\n      for epoch")
        + """
    import pdb, traceback, gradpdb
    gradpdb.enable()
    try:
        main()
    except gradpdb.NonFiniteGradientError as error:
        traceback.print_exception(error)
        pdb.post_mortem(error.__traceback__)
    gradpdb.disable()
    """,
    )
    run = piped(script, commands=["p k", "ll", "up", "p t", "c"], python=each_python)
    opening, k, listing, _, t, _ = run.replies
    assert "script.py(10)distance()" in opening and (k, t) == ("2", "17")
    assert "def distance" in listing and "def loss" not in listing
    assert "the frames below ran earlier" in run.err
    assert "line 10, in distance\n    return np.sqrt(np.sum(d * d)) + k\n           " in run.err


def test_a_caught_failure_is_freed_at_once(each_python, piped, tmp_path):
    script = write(
        tmp_path,
        """
        import gc, weakref, gradpdb
        import autograd.numpy as np
        from autograd import grad

        def attempt():
            try:
                with gradpdb.record():
                    grad(lambda x: np.sqrt(x))(np.zeros(()))
            except gradpdb.NonFiniteGradientError as error:
                return weakref.ref(error)

        gc.disable()
        print(attempt()())
        """,
    )
    run = piped(script, python=each_python)
    assert run.out == "None\n", run.err


def test_snapshots_of_plain_frames(each_python, piped, tmp_path):
    """What `gradpdb.frames` promises of `f_locals`, which changed in 3.12 and again in 3.13."""
    script = write(
        tmp_path,
        """
        import asyncio, sys, weakref
        from gradpdb import frames

        def take():
            return frames.store.capture(sys._getframe(1))

        def seen(snapshot, *names):
            frame = frames.thaw(snapshot)[-1]
            print(*({**frame.globals, **frame.locals}.get(name) for name in names))

        class Thing:
            pass

        def function():
            k = 1
            def rebind():
                nonlocal k
                k += 1
            first = take()
            rebind()
            inside = [take() for i in range(3)]
            mine = locals()
            take()
            print("k" in mine)
            seen(first, "k"), seen(inside[1], "k", "i")

        def deletes():
            thing = Thing()
            alive, snapshot = weakref.ref(thing), take()
            del thing
            print(alive())

        def generator():
            for n in range(3):
                yield take()

        async def coroutine(c):
            await asyncio.sleep(0)
            return take()

        outer = "module"
        at_top = [take() for j in range(3)]
        outer = "later"
        seen(at_top[1], "outer", "j")
        function(), deletes()
        seen(list(generator())[1], "n")
        seen(asyncio.run(coroutine(5)), "c")

        class Body:
            member = 6
            snapshot = take()
        seen(Body.snapshot, "member")
        """,
    )
    run = piped(script, python=each_python)
    assert run.out.splitlines() == ["module 1", "True", "1", "2 1", "None", "1", "5", "6"], run.err
