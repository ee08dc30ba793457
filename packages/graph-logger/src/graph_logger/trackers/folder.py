"""Files in the log folder, which may be local or any fsspec URL that Lightning accepts."""

import os
from pathlib import Path
from typing import Any

from graph_logger.formats import write_atomically
from graph_logger.trackers.bundle import Bundle

SUFFIXES = ("html", "json")


def log_folders(trainer: Any) -> list[str]:
    """Each logger's own folder; without one, the first logger's or the trainer's root folder.

    `trainer.log_dir` would do for the first, but it waits for all ranks to ask.
    """
    folders = [logger.log_dir for logger in trainer.loggers if logger.log_dir]
    if not folders:
        roots = [logger.save_dir for logger in trainer.loggers[:1] if logger.save_dir]
        folders = roots or [trainer.default_root_dir]
    return list(dict.fromkeys(map(os.fspath, folders)))


def write(folder: str, bundle: Bundle) -> dict[str, Path | str]:
    """Write the files, and return the path or URL of each by its suffix."""
    written: dict[str, Path | str] = {}
    for suffix in SUFFIXES:
        name, text = f"{bundle.name}.{suffix}", bundle.text(suffix)
        if "://" in folder:
            import fsspec  # type: ignore[import-untyped]

            written[suffix] = f"{folder.rstrip('/')}/{name}"
            with fsspec.open(written[suffix], "wb") as file:
                file.write(text.encode())
        else:
            written[suffix] = path = Path(folder, name).absolute()
            write_atomically(path, text)
    return written
