"""Run the core of the tests on other versions of torch, JAX and Python.

    python tools/versions.py [NAME ...]

Each environment is built once, under build/versions/, by `micromamba` from conda-forge: PyPI's
builds of torch bring gigabytes of CUDA with them.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
NEEDED_BY_TESTS = ("pytest", "pytest-timeout", "pytest-xdist", "pexpect", "scipy", "autograd")
TORCH_CORE = (
    *(
        f"tests/pytorch/test_{name}.py"
        for name in (
            *("nonfinite", "late_checks", "later_passes", "graph_errors", "hints"),
            *("healthy", "snapshots", "private_names", "wrong_gradient", "function_aliases"),
        )
    ),
    "tests/watching/test_diagnoses.py",
    "tests/watching/test_silent.py",
)
#: What depends on the version of Python more than on that of a framework.
PYTHON_CORE = ("tests/test_source.py", "tests/hips", "tests/prompting/test_versions.py")
JAX_BASICS = ("tests/jax_backend/test_jax_blame.py",)
#: On 0.7, `pmap` is a transformation of its own, which gets no line.
JAX_BUT_PMAP = (*JAX_BASICS, "-k", "not pmap")
JAX_ALL = ("tests/jax_backend",)
#: The newest Flax NNX cannot be imported on JAX 0.12.2.
JAX_BUT_NNX = (*JAX_ALL, "--ignore=tests/jax_backend/test_jax_nnx.py")
JAX_LIBRARIES = (
    *("flax==0.12.12", "optax==0.2.9", "numpyro==0.22.0"),
    *("diffrax==0.7.2", "equinox==0.13.8", "optimistix==0.1.0"),
)


class Environment(NamedTuple):
    python: str
    tests: tuple[str, ...]
    from_conda: tuple[str, ...] = ()
    from_pypi: tuple[str, ...] = ()


def with_torch(version: str, python: str, *more_tests: str) -> Environment:
    return Environment(python, (*TORCH_CORE, *more_tests), (f"pytorch={version}=cpu_*",))


ENVIRONMENTS = {
    "torch-2.6": with_torch("2.6.0", "3.12"),
    "torch-2.7": with_torch("2.7.1", "3.12"),
    "torch-2.8": with_torch("2.8.0", "3.13"),
    "torch-2.9": with_torch("2.9.1", "3.13"),
    "torch-2.10": with_torch("2.10.0", "3.14", "tests/stacks/test_compile.py", *PYTHON_CORE),
    # conda-forge has no build of this one.
    "torch-2.11": Environment("3.12", TORCH_CORE, from_pypi=("torch==2.11.0",)),
    "torch-2.12": with_torch("2.12.1", "3.11"),
    "torch-2.14": with_torch("2.14.1", "3.13"),
    "jax-0.7": Environment("3.11", JAX_BUT_PMAP, from_pypi=("jax==0.7.2",)),
    "jax-0.8": Environment("3.12", JAX_BASICS, from_pypi=("jax==0.8.3",)),
    "jax-0.9": Environment("3.12", JAX_BASICS, from_pypi=("jax==0.9.2",)),
    "jax-0.11": Environment("3.12", JAX_ALL, from_pypi=("jax==0.11.2", *JAX_LIBRARIES)),
    "jax-0.12": Environment("3.13", JAX_BUT_NNX, from_pypi=("jax==0.12.2", *JAX_LIBRARIES)),
}


def build(name: str, environment: Environment) -> Path:
    """Gives its interpreter."""
    folder = ROOT / "build" / "versions" / name
    python, stamp = folder / "bin" / "python", folder / "built-from.txt"
    from_conda = (f"python={environment.python}", "pip", *environment.from_conda)
    from_pypi = (*NEEDED_BY_TESTS, *environment.from_pypi)
    wanted = " ".join((*from_conda, *from_pypi, (ROOT / "pyproject.toml").read_text()))
    if not (stamp.exists() and stamp.read_text() == wanted):
        shutil.rmtree(folder, ignore_errors=True)
        create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *from_conda]
        subprocess.run(create, check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *from_pypi, "-e", ROOT], check=True)
        stamp.write_text(wanted)
    return python


def passes(name: str, workers: str) -> bool:
    environment = ENVIRONMENTS[name]
    print(f"\n== {name}, Python {environment.python}", flush=True)
    try:
        python = build(name, environment)
    except subprocess.CalledProcessError as error:
        print(f"{name} could not be built: {error}", file=sys.stderr)
        return False
    command = [
        python,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-n",
        workers,
        "--dist",
        "loadfile",
    ]
    variables = {**os.environ, "GRADPDB_TEST_PYTHONS": environment.python}
    return subprocess.run([*command, *environment.tests], cwd=ROOT, env=variables).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(ENVIRONMENTS)}")
    parser.add_argument("--workers", default="auto", help="pytest-xdist's -n")
    args = parser.parse_args()
    if unknown := set(args.names) - set(ENVIRONMENTS):
        parser.error(f"no such environment: {', '.join(sorted(unknown))}")
    if shutil.which("micromamba") is None:
        parser.error("micromamba, which builds the environments, is not on PATH")
    results = {name: passes(name, args.workers) for name in args.names or ENVIRONMENTS}
    print()
    for name, has_passed in results.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
