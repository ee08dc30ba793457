"""Where the packages are, and what they declare."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Package:
    """One folder under `packages/`."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def import_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def pyproject(self) -> dict[str, Any]:
        return read_toml(self.path / "pyproject.toml")

    def group(self, name: str) -> list[str]:
        """Return the requirements of a dependency group, such as `test` or `bench`."""
        return list(self.pyproject.get("dependency-groups", {}).get(name, []))


def read_toml(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8-sig"))


def packages(root: Path = ROOT) -> dict[str, Package]:
    """Return the packages of a repository by name."""
    found = sorted(root.glob("packages/*/pyproject.toml"))
    return {path.parent.name: Package(path.parent) for path in found}
