"""A CPU-shadow replay debugger for CUDA device-side asserts."""
