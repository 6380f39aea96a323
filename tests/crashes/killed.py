"""Run a script and SIGKILL it in the middle of its third model call: ``python killed.py train.py ARGS``."""

import os
import runpy
import signal
import sys

import torch

calls = []


def count(module, args):
    calls.append(id(module))
    if calls[:-1].count(calls[0]) == 3:
        os.kill(os.getpid(), signal.SIGKILL)


if sys.argv[1].startswith("--local_rank"):  # deepspeed puts this in front of the script's name
    sys.argv[1:3] = sys.argv[2], sys.argv[1]
del sys.argv[0]
sys.path[0] = os.getcwd()
torch.nn.modules.module.register_module_forward_pre_hook(count)
runpy.run_path(sys.argv[0], run_name="__main__")
