"""Walks a traced graph and has each node converted."""
