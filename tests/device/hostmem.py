"""Importing this gives torch the device "hostmem" of hostmem.cpp, for the rest of the process.

The first import compiles it with g++.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch


class Meters(ctypes.Structure):
    """The device's counts, and then its two switches."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("host_reads", "kernels", "races", "live_bytes", "peak_bytes"),
            *("is_capturing", "fills_with_nan"),
        )
    )


def compiled():
    source, installed = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    digest = hashlib.sha1(f"{source.read_text()} {installed} {torch.__version__}".encode())
    library = Path(tempfile.gettempdir()) / f"gradpdb-hostmem-{digest.hexdigest()}.so"
    if not library.exists():
        command = ["g++", "-std=c++20", "-fPIC", "-shared", source, f"-I{installed / 'include'}"]
        command += [f"-L{installed / 'lib'}", "-ltorch_cpu", "-lc10"]
        unfinished = f"{library}.{os.getpid()}"  # another test process may be compiling too
        subprocess.run([*command, "-o", unfinished], check=True)
        os.replace(unfinished, library)
    return ctypes.CDLL(str(library))


meters = Meters.in_dll(compiled(), "hostmem_meters")

torch.utils.rename_privateuse1_backend("hostmem")
torch._register_device_module(
    "hostmem",
    SimpleNamespace(
        device_count=lambda: 2,
        current_device=lambda: 0,
        device=lambda index: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16],
        # Its random numbers are the CPU's.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
    ),
)
