"""Measurements. Each prints the figures that docs/benchmarks.md records."""
