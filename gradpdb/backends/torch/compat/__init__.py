"""Every private name and message of torch that gradpdb relies on, by feature.

No other folder uses one. `tests/pytorch/test_private_names.py` checks that, and each name.
"""
