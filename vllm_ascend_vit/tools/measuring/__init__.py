"""Timing on the user's ranks: calibration and benchmarks."""
