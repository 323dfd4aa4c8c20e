"""Training under torchrun, whose rank 1 fails in the way that the argument names."""

import ctypes
import os
import signal
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
print("validation error: 0.031", flush=True)
dist.barrier()
if dist.get_rank() == 1:
    match sys.argv[1]:
        case "shapes":
            torch.ones(2, 3) @ torch.ones(4, 5)
        case "checkpoint":
            torch.load("missing.pt")
        case "assert":
            assert torch.ones(1).item() == 2, "the batch is empty"
        case "segfault":
            ctypes.string_at(0)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(torch.ones(1))
