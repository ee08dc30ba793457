"""The commands behind `tools/run`."""
