"""`tools/run docs`: build the manual from the READMEs, the docs and the docstrings."""

import argparse
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import griffe
import lxml.html
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import MkDocsException

from tools.tasks.readme import LINK, PICTURES
from tools.tasks.workspace import ROOT, Package, TaskError, exit_with, packages, read_text

SETTINGS = ROOT / "tools" / "manual"


class Pages:
    """The site's sources, in the repository's own layout so that relative links hold."""

    def __init__(self, root: Path, folder: Path) -> None:
        self.root = root
        self.folder = folder

    def write(self, path: Path, text: str) -> str:
        # MkDocs and GitHub Pages both leave out a file or folder whose name starts with a dot.
        parts = [part.lstrip(".") for part in path.relative_to(self.root).parts]
        page = self.folder.joinpath(*parts)
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(text, encoding="utf-8")
        return page.relative_to(self.folder).as_posix()

    def add(self, path: Path) -> str:
        """Add a file or a folder, with all that it links to, and return its name in the site."""
        if path.is_dir() and (path / "README.md").exists():
            path /= "README.md"
        name = path.relative_to(self.root).as_posix()
        if path.suffix in PICTURES:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, self.folder / name)
            return name
        if path.is_dir():
            scripts = [f"## {file.name}\n\n{listing(file)}" for file in sorted(path.glob("*.py"))]
            return self.write(path / "index.md", "\n".join([f"# {path.name.title()}\n", *scripts]))
        if path.suffix != ".md":
            page = path.with_name(f"{path.name}.md")
            return self.write(page, f"# {path.name}\n\n{listing(path)}")
        if not (self.folder / name).exists():
            # Pages link to each other in circles. The empty page marks this one as visited.
            self.write(path, "")
            self.write(path, LINK.sub(lambda link: self._follow(link, path), read_text(path)))
        return name

    def _follow(self, link: re.Match[str], page: Path) -> str:
        if link["target"] is None:
            return link[0]
        target = Path(os.path.normpath(page.parent / link["target"]))
        if not target.exists():
            raise TaskError(f"{page} links to {link['target']}, which does not exist.")
        relative = os.path.relpath(self.root / self.add(target), page.parent)
        return f"]({Path(relative).as_posix()}"


def listing(file: Path) -> str:
    return f"`````{file.suffix.lstrip('.') or 'text'}\n{read_text(file)}`````\n"


def reference(package: Package) -> str:
    """Return the page that mkdocstrings fills with each public name."""
    source = griffe.load(
        package.import_name, search_paths=[package.path / "src"], allow_inspection=False
    )
    lines = ["---\nsearch: { boost: 2 }\n---", f"# {package.name} API"]
    for name in package.public_modules:
        submodule = name.partition(".")[2]
        module = source[submodule] if submodule else source
        lines += [f"## `{name}`", module.docstring.value if module.docstring else ""]
        lines += [
            entry(module[str(member)])
            for member in module.exports or ()
            if f"{name}.{member}" not in package.public_modules
        ]
    return "\n\n".join(lines)


def entry(member: griffe.Object | griffe.Alias) -> str:
    """Return a name's part of the reference. A framework's own class is only named."""
    try:
        if isinstance(member, griffe.Alias):
            member.resolve_target()
    except griffe.AliasResolutionError as error:
        return f"### `{member.path}`\n\nThis is another name for `{error.alias.target_path}`."
    return f"::: {member.path}\n    options: {{ heading_level: 3 }}"


def section(package: Package, pages: Pages) -> list[Any]:
    """Add a package's pages, with its docs in the order of its README's last links to them."""
    readme = read_text(package.path / "README.md")
    docs = sorted(package.path.glob("docs/*.md"), key=lambda doc: readme.rfind(f"docs/{doc.name}"))
    examples = list(package.path.glob("examples"))
    return [
        *map(pages.add, [package.path, *docs, *examples]),
        pages.write(package.path / "api.md", reference(package)),
        pages.add(package.path / "CHANGELOG.md"),
    ]


def check_links(site: Path) -> None:
    """Raise if a built page leads to a file that the site lacks. MkDocs checks only Markdown."""
    for page in set(site.rglob("*.html")) - {site / "404.html"}:
        document = lxml.html.fromstring(page.read_bytes())
        for address in {address for _, _, address, _ in document.iterlinks()}:
            parts = urlsplit(address)
            if not parts.scheme and not (page.parent / unquote(parts.path)).exists():
                raise TaskError(f"{page} links to {address}, which is not in the site.")


def build_site(root: Path, site: Path) -> Path:
    """Write the site. A broken link, or a docstring that cannot be parsed, is an error."""
    with tempfile.TemporaryDirectory() as scratch:
        pages = Pages(root, Path(scratch, "pages"))
        guides = [path for path in (root / "CONTRIBUTING.md", root / "tools") if path.exists()]
        navigation = [
            {"Home": pages.add(root)},
            *({name: section(package, pages)} for name, package in packages(root).items()),
            {"Contributing": list(map(pages.add, guides))},
        ]
        for name in ("manual.css", "manual.js"):
            shutil.copy(SETTINGS / name, pages.folder)
        sources = [str(package.path / "src") for package in packages(root).values()]
        settings = Path(scratch, "mkdocs.yml")
        added = {"INHERIT": str(SETTINGS / "mkdocs.yml"), "nav": navigation}
        settings.write_text(json.dumps(added), encoding="utf-8")
        try:
            config = load_config(str(settings), docs_dir="pages", site_dir=str(site))
            config.plugins["mkdocstrings"].config["handlers"]["python"]["paths"] = sources
            config.plugins.on_startup(command="build", dirty=False)
            build(config)
        except MkDocsException as error:
            raise TaskError(f"The manual has faults, listed above. {error}") from error
    check_links(site)
    return site


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tools/run docs", description=__doc__)
    parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    site = build_site(ROOT, ROOT / "site")
    print(f"Built {site}. To search it, serve it: python -m http.server --directory site")
    return 0


if __name__ == "__main__":
    exit_with(main)
