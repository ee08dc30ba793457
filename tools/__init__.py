"""Contributor tooling: see README.md in this folder."""
