"""The device under test: the one in host memory, or the one that GRADPDB_TEST_DEVICE names.

As a pytest plugin, `-p accelerator`, it makes that the default device of every test.
"""

import os

import torch

NAME = os.environ.get("GRADPDB_TEST_DEVICE", "hostmem")
if NAME == "hostmem":
    import hostmem  # noqa: F401
if not torch.get_device_module(NAME).is_available():
    raise SystemExit(f"This torch finds no {NAME} device.")


def pytest_collection_modifyitems(items):
    """`both_paths` only stands in for a device, and `cpu_only` tests say why they are."""
    items[:] = [
        item
        for item in items
        if "immediate" not in item.name and not item.get_closest_marker("cpu_only")
    ]


def pytest_configure():
    torch.set_default_device(NAME)
