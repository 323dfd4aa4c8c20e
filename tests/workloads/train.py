"""A step of distributed training, in which the last rank meets the fault that the argument names."""

import ctypes
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def load_batch(fault):
    if fault == "exception":
        raise ValueError("the batch is empty")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(600)
    return torch.ones(1)


dist.init_process_group("gloo")
dist.barrier()
Path("ready").touch()
rank, ranks = dist.get_rank(), dist.get_world_size()
total = load_batch(sys.argv[-1] if rank == ranks - 1 else "none")
dist.all_reduce(total)
print(f"{total.item():.0f} ranks")
dist.destroy_process_group()
