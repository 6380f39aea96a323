"""The former name of the function mode, until its last importers have moved."""

from .fake_cuda import FakeCudaMode

Stage = FakeCudaMode
