"""Turns a real pass into a `Graph`: `watcher` sees it, `tracer` notes it, `build` ends it."""
