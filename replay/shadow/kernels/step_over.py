"""The former name of the kernel fallback, until its last importer has moved."""

from ..kernel_fallback import KernelFallback

Stepper = KernelFallback
