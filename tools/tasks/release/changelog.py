"""A package's `CHANGELOG.md`: `## Unreleased`, then `## X.Y.Z - date` for each release."""

import re
from datetime import date

from tools.tasks.workspace import Package, TaskError, read_text

_UNRELEASED = r"(?i:\[?unreleased\]?)"


def notes(package: Package, version: str | None = None) -> str:
    """Return the notes of a released version, or the unreleased ones."""
    title = rf"{re.escape(version)} - \d{{4}}-\d\d-\d\d" if version else _UNRELEASED
    section = _section(package, title, f"{version} - YYYY-MM-DD" if version else "Unreleased")
    return section["notes"].strip()


def dated(package: Package, version: str, day: date) -> str:
    """Return the changelog's text with the unreleased notes moved under a version."""
    section = _section(package, _UNRELEASED, "Unreleased")
    headings = f"## Unreleased\n\n## {version} - {day.isoformat()}\n"
    return section.string[: section.start()] + headings + section.string[section.start("notes") :]


def _section(package: Package, title: str, shown: str) -> re.Match[str]:
    path = package.path / "CHANGELOG.md"
    pattern = rf"^## +{title}[ \t]*(?:\n|\Z)(?P<notes>.*?)(?=^## |\Z)"
    text = read_text(path) if path.exists() else ""
    section = re.search(pattern, text, re.MULTILINE | re.DOTALL)
    if section is None:
        raise TaskError(f"{path} has no section `## {shown}`. Add it, with the release's notes.")
    if not re.sub(r"(?s:<!--.*?-->)|^#+ .*|^[-*] *$", "", section["notes"], flags=re.M).strip():
        raise TaskError(f"{path} has no notes under `## {shown}`. List what users see changed.")
    return section
