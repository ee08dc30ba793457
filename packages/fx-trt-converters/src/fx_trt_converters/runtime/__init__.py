"""Runs, saves and loads compiled modules."""
