"""A program with no autodiff failure runs as it does under `python`. Each test compares the two."""

import os
import py_compile
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import python, write

WHO_AM_I = """
    import sys
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, __name__, __file__, __package__, __doc__, sep="\\n")
    print(vars(main) is globals(), list(globals()), type(__builtins__).__name__)
    print(getattr(__loader__, "__name__", type(__loader__).__name__), __spec__ and __spec__.name)
"""


def same(folder, *words, flags=(), **options):
    plain = python(*flags, *words, cwd=folder, **options)
    ours = python(*flags, "-m", "gradpdb", *words, cwd=folder, **options)
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)
    assert ours.returncode == plain.returncode
    return ours


@pytest.mark.parametrize(
    "words",
    [
        ["sub/who.py"],
        ["./sub/../sub/who.py", "a b", ""],
        ["link.py"],
        ["sub/who.py", "--report", "x", "-c", "-m", "--", "--help", "--pro"],
        ["--", "sub/who.py", "--"],
        ["-m", "sub.who", "-h", "--check", "x"],
        ["-msub.who"],
        ["-m", "sub"],
        ["sub"],
        ["app.zip", "x"],
        ["who.pyc"],
    ],
    ids=" ".join,
)
def test_the_program_sees_the_same_interpreter(tmp_path, words):
    script = write(tmp_path, WHO_AM_I, "sub/who.py")
    write(tmp_path, WHO_AM_I, "sub/__main__.py")
    write(tmp_path, "import sys; print(sys.argv)", "sub/__init__.py")
    (tmp_path / "link.py").symlink_to(script)
    py_compile.compile(script, tmp_path / "who.pyc")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(script, "__main__.py")
    assert "__main__" in same(tmp_path, *words).stdout


def test_a_script_on_stdin(tmp_path):
    source = write(tmp_path, WHO_AM_I).read_text()
    assert "<stdin>" in same(tmp_path, "-", "x", stdin=source).stdout


def test_safe_path(tmp_path):
    assert same(tmp_path, write(tmp_path, WHO_AM_I), flags=["-P"]).returncode == 0


def test_the_console_script(tmp_path):
    script = write(tmp_path, WHO_AM_I)
    launcher = Path(sys.executable).with_name("gradpdb")
    assert python(launcher, script, "-x").stdout == python(script, "-x").stdout != ""


ENDINGS = {
    "exit": ("sys.exit()", 0),
    "exit 3": ("sys.exit(3)", 3),
    "exit -1": ("sys.exit(-1)", 255),
    "exit True": ("sys.exit(True)", 1),
    "exit text": ("sys.exit('no data')", 1),
    "exit tuple": ("raise SystemExit(0, 2)", 1),
    "exit while handling": ("try: 1 / 0\nexcept Exception: sys.exit(4)", 4),
    "error": ("def f(): return {}['key']\nf()", 1),
    "chained": ("try: 1 / 0\nexcept Exception as e: raise ValueError('v') from e", 1),
    "group": ("raise ExceptionGroup('g', [ValueError(1), KeyError(2)])", 1),
    "note": ("e = ValueError(); e.add_note('mine'); raise e", 1),
    "missing import": ("import no_such_module", 1),
    "syntax error": ("def f(:", 1),
    "own hook": (
        "import traceback\nsys.excepthook = lambda t, e, tb: print(traceback.format_tb(tb))\n1 / 0",
        1,
    ),
    "hook exits": ("sys.excepthook = lambda *_: sys.exit(7)\n1 / 0", 7),
    "hook fails": ("sys.excepthook = lambda *_: [][0]\n1 / 0", 1),
    "last value": ("atexit.register(lambda: print(repr(sys.last_value)))\n1 / 0", 1),
    "thread fails": ("t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()", 0),
    "thread outlives": (
        "def late(): threading.main_thread().join(); print('late')\n"
        "threading.Thread(target=late).start()\nsys.exit(5)",
        5,
    ),
    "idle pool": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(); print(pool.submit(int).result())",
        0,
    ),
    "closed streams": ("sys.stdin.close(); sys.stdout.close(); 1 / 0", 1),
    "fork": ("if os.fork() == 0: sys.exit(6)\nprint(os.waitstatus_to_exitcode(os.wait()[1]))", 0),
    "interrupt": ("raise KeyboardInterrupt", -signal.SIGINT),
}


@pytest.mark.parametrize(("ending", "status"), ENDINGS.values(), ids=ENDINGS)
def test_every_way_to_end(tmp_path, ending, status):
    start = "import atexit, os, sys, threading\natexit.register(os.write, 1, b'bye')\n"
    assert same(tmp_path, write(tmp_path, start + ending)).returncode == status


def test_an_error_in_a_module(tmp_path):
    write(tmp_path, "1 / 0", "broken.py")
    assert "ZeroDivisionError" in same(tmp_path, "-m", "broken").stderr


def test_an_error_that_passes_through_a_recorded_call(tmp_path):
    source = """
        from autograd import grad
        grad(lambda x: {}["key"])(1.0)
    """
    assert "KeyError" in same(tmp_path, write(tmp_path, source)).stderr


def test_stdin_is_the_programs(tmp_path):
    script = write(tmp_path, "import sys; print(input(), sys.stdin.read())")
    assert same(tmp_path, script, stdin="one\ntwo").stdout == "one two\n"


def test_ctrl_c(tmp_path):
    script = write(tmp_path, "import signal; print(flush=True); signal.pause()")

    def interrupted(*runner):
        command = [sys.executable, *runner, script]
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            lines = process.stderr.read().splitlines()
        return process.returncode, lines[:3], lines[-1]  # the carets depend on the moment

    ours = interrupted("-m", "gradpdb")
    assert ours == interrupted()
    assert ours[0] == -signal.SIGINT


@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"]], ids=" ".join)
def test_pickling_and_spawn(tmp_path, words):
    source = """
        import atexit, dataclasses, multiprocessing, pickle

        @dataclasses.dataclass
        class Point:
            x: int

        def moved(point):
            return Point(point.x + 1)

        if __name__ == "__main__":
            atexit.register(lambda: print(pickle.loads(pickle.dumps(Point(0)))))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(moved, [Point(1)]))
    """
    write(tmp_path, source, "job.py")
    assert same(tmp_path, *words).stdout == "[Point(x=2)]\nPoint(x=0)\n"


def test_training_with_dataloader_workers(tmp_path):
    source = """
        import torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return torch.randn(3) + index

        if __name__ == "__main__":
            torch.manual_seed(0)
            model = torch.nn.Linear(3, 1)
            for start in ("fork", "spawn"):
                data = torch.utils.data.DataLoader(
                    Noise(), 2, shuffle=True, num_workers=1, multiprocessing_context=start
                )
                for batch in data:
                    model(batch).square().sum().backward()
                print(model.weight.grad.tolist())
    """
    assert same(tmp_path, write(tmp_path, source)).stdout.count("[[") == 2


@pytest.mark.parametrize("debugger", ["auto", "pdb", "ipython"])
def test_nothing_heavy_is_imported_before_the_script(tmp_path, debugger):
    source = """
        import sys
        heavy = {"torch", "jax", "autograd", "numpy", "rich", "jinja2", "pdb", "IPython"}
        print(sorted(heavy & set(sys.modules)))
    """
    options = ["--report", "r.html", "--dump", "d", "--debugger", debugger]
    run = python("-m", "gradpdb", *options, write(tmp_path, source), cwd=tmp_path)
    assert (run.stdout, run.stderr) == ("[]\n", "")
    assert os.listdir(tmp_path) == ["script.py"]


def test_the_script_gets_its_own_namesakes_of_our_imports(tmp_path):
    names = ["argparse", "code", "dataclasses", "gettext", "rich", "token"]
    for name in names:
        write(tmp_path, f"print('my {name}')", f"app/{name}.py")
    script = write(tmp_path, f"import {', '.join(names)}", "app/script.py")
    assert same(tmp_path, script).stdout.count("my ") == len(names)
