"""The processes that train together, and what spreads a model over them. A single process is a world of size 1."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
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

FIRST_RANK_TIMEOUT = timedelta(days=30)  # the others wait this long for it, but notice at once if it dies


@dataclass(frozen=True)
class World:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of matrix products; weights and moments are always float32
    rank: int = 0
    size: int = 1
    replicas: int = 1  # how many copies of the model the ranks hold between them
    wait_group: "distributed.ProcessGroup | None" = None  # where the others wait for the first rank

    @classmethod
    def alone(cls, system: System, slot: int | None = None) -> "World":
        """Processes of one machine take its GPUs in turn, by `slot` or else by torchrun's local rank."""
        has_gpu = torch.cuda.is_available()
        if system.device == "cuda" and not has_gpu:
            raise TierserveError("PyTorch finds no CUDA device: use --device cpu, or install a CUDA build of it.")
        on_gpu = has_gpu and system.device != "cpu"
        reduced = system.precision == "bfloat16" or (system.precision == "auto" and on_gpu)
        device = torch.device("cpu")
        if on_gpu:
            index = int(os.environ.get("LOCAL_RANK", 0)) if slot is None else slot % torch.cuda.device_count()
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        return cls(device, torch.bfloat16 if reduced else torch.float32)

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the model."""
        return self.size // self.replicas

    def single_rank(self) -> "World":
        return World(self.device, self.dtype)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def total(self, values: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def least_free_bytes(self) -> int | None:
        """The least free memory on any rank's GPU, or None on a CPU."""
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
        distributed.broadcast_object_list(outcome, src=0, group=self.wait_group)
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
    distributed.init_process_group("cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo")
    try:
        rank, size = distributed.get_rank(), distributed.get_world_size()
        # A step keeps the usual time limit, which ends a hung run. Tokenizing a corpus can take much longer.
        wait_group = distributed.new_group(backend="gloo", timeout=FIRST_RANK_TIMEOUT)
        replicas = _nodes(size) if system.sharding == "hybrid" else 1
        yield replace(world, rank=rank, size=size, replicas=replicas, wait_group=wait_group)
    finally:
        distributed.destroy_process_group()


def _nodes(size: int) -> int:
    counts: list[Any] = [None] * size
    distributed.all_gather_object(counts, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
    if len(set(counts)) > 1 or not counts[0]:
        raise TierserveError('system.sharding = "hybrid" needs torchrun with the same --nproc-per-node on every node.')
    return size // int(counts[0])


def parallelise(loss: JointLoss, system: System, world: World) -> None:
    """Adds recomputation, compilation and sharding, in that order, to a finished model."""
    if not system.compile:  # the compiler fuses the plain slices by itself
        use_fast_paths(loss.module)
    for block in loss.module.blocks:
        if system.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if system.compile:
            block.forward = torch.compile(block.forward, dynamic=False)
    if world.size > 1:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        sides = {"replicas": world.replicas} if world.replicas > 1 else {}
        sides["shards"] = world.shards
        mesh = init_device_mesh(world.device.type, tuple(sides.values()), mesh_dim_names=tuple(sides))
        # Blocks travel in the working type. The embedding does not, so the residual stream stays float32.
        policy = MixedPrecisionPolicy(world.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in loss.module.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(loss, mesh=mesh, reshard_after_forward=True)
        register_fsdp_forward_method(loss, "logprobs")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a tensor that may be sharded. It shares the tensor's memory."""
    rows: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]
    return rows


def local_rows(whole: Tensor, world: World) -> Tensor:
    """This rank's rows of a whole tensor, cut as FSDP cuts."""
    length, shard = -(-len(whole) // world.shards), world.rank % world.shards
    return whole[shard * length : (shard + 1) * length]
