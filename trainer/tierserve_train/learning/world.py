"""The processes that train together, and what spreads a model over them. One process is a world too."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.utils.checkpoint import checkpoint

from tierserve.errors import TierserveError
from tierserve_train.config import System
from tierserve_train.learning.objective import JointLoss
from tierserve_train.learning.staircase import use_fast_paths

Result = TypeVar("Result")


@dataclass(frozen=True)
class World:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of matrix products; weights and moments are always float32
    rank: int = 0
    size: int = 1

    @classmethod
    def alone(cls, system: System) -> "World":
        has_gpu = torch.cuda.is_available()
        if system.device == "cuda" and not has_gpu:
            raise TierserveError("PyTorch finds no CUDA device: use --device cpu, or install a CUDA build of it.")
        on_gpu = has_gpu and system.device != "cpu"
        reduced = system.precision == "bfloat16" or (system.precision == "auto" and on_gpu)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
        return cls(device, torch.bfloat16 if reduced else torch.float32)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def total(self, values: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def least_free_bytes(self) -> int | None:
        """On any rank's GPU."""
        if self.device.type != "cuda":
            return None
        free = torch.tensor(torch.cuda.mem_get_info(self.device)[0], device=self.device)
        if self.size > 1:
            distributed.all_reduce(free, distributed.ReduceOp.MIN)
        return int(free)

    def once(self, action: Callable[[], Result]) -> Result:
        """Runs `action` on the first rank, and gives every rank its result or its fault."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (TierserveError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        result: Result = outcome[0]
        return result


@contextmanager
def join_world(system: System) -> Iterator[World]:
    """Joins the ranks that torchrun started, if it did."""
    world = World.alone(system)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield world
        return
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo")
    try:
        yield World(world.device, world.dtype, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def parallelise(loss: JointLoss, system: System, world: World) -> None:
    """Adds recomputation, compilation and sharding, in that order, to a model that knows of none of them."""
    if not system.compile:  # the compiler fuses the plain slices by itself
        use_fast_paths(loss.module)
    for block in loss.module.blocks:
        if system.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if system.compile:
            block.forward = torch.compile(block.forward, dynamic=False)
    if world.size > 1:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(world.device.type, (world.size,))
        # Blocks travel in the working type. The embedding does not, so the residual stream stays float32.
        policy = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in loss.module.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(loss, mesh=mesh, reshard_after_forward=True)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a tensor that may be sharded. It shares the tensor's memory."""
    rows: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]
    return rows


def local_rows(whole: Tensor, world: World) -> Tensor:
    """This rank's rows of a whole tensor, cut as FSDP cuts."""
    length = -(-len(whole) // world.size)
    return whole[world.rank * length : (world.rank + 1) * length]
