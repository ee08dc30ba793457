"""A graph on its way to the trackers."""

from pathlib import Path

from graph_logger.formats import RENDERERS
from graph_logger.graph import Graph


class Bundle:
    """Renders each format once, however many trackers ask for it."""

    def __init__(self, graph: Graph, name: str, scratch: Path) -> None:
        self.graph = graph
        self.name = name
        self._scratch = scratch
        self._texts: dict[str, str] = {}

    def text(self, suffix: str) -> str:
        """The graph as "html", "svg", "dot" or "json"."""
        if suffix not in self._texts:
            self._texts[suffix] = RENDERERS[suffix](self.graph, None)
        return self._texts[suffix]

    def file(self, suffix: str) -> str:
        """The same as a file, which lasts only until the tracker's `log` returns."""
        path = self._scratch / f"{self.name}.{suffix}"
        path.write_bytes(self.text(suffix).encode())
        return str(path)
