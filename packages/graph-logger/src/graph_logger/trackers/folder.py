"""Files in the log folder, which may be local or any fsspec URL that Lightning accepts."""

from pathlib import Path

from graph_logger.formats import write_atomically
from graph_logger.trackers.bundle import Bundle

SUFFIXES = ("html", "json")


def write(folder: str, bundle: Bundle) -> dict[str, Path | str]:
    """Write the files, and return the path or URL of each by its suffix."""
    written: dict[str, Path | str] = {}
    for suffix in SUFFIXES:
        name = f"{bundle.name}.{suffix}"
        text = bundle.text(suffix)
        if "://" in folder:
            import fsspec  # type: ignore[import-untyped]

            written[suffix] = f"{folder.rstrip('/')}/{name}"
            with fsspec.open(written[suffix], "wb") as file:
                file.write(text.encode())
        else:
            written[suffix] = path = Path(folder, name).absolute()
            write_atomically(path, text)
    return written
