"""Deciding what to quantize: calibrate, rank, then search."""
