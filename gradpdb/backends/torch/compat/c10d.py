"""Private names of `torch.distributed` and FSDP."""

import sys
from contextlib import suppress
from typing import Any

import torch


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def rank_in(boxed_group: Any) -> int:
    return int(torch.distributed.ProcessGroup.unbox(boxed_group).rank())


def collectives_so_far() -> int:
    total = 0
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    for group in list(groups):
        with suppress(RuntimeError):  # a backend that does not count
            total += group._get_sequence_number_for_group()
    return total


def sharded_parameters() -> dict[int, Any]:
    """FSDP2's sharded parameters, by the id of the whole one that the graph uses."""
    module = sys.modules.get("torch.distributed._composable_state")
    states = {each() for each in module._module_state_mapping.values()} if module else ()
    groups = [group for state in states for group in getattr(state, "_fsdp_param_groups", ())]
    return {
        id(each._unsharded_param): each.sharded_param
        for group in groups
        for each in group.fsdp_params
        if hasattr(each, "_unsharded_param")
    }


def is_sharded(value: object) -> bool:
    names = {cls.__name__ for cls in type(value).__mro__}
    return not names.isdisjoint(("DTensor", "FSDPModule", "FullyShardedDataParallel"))
