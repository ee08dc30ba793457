"""`tools/run bench <package>`: run `benchmarks/run.py` in an environment that has the peers."""

import argparse
import subprocess
import sysconfig
from pathlib import Path

from tools.tasks.environment import Environment
from tools.tasks.workspace import ROOT, Package, exit_with, packages, pins


def peer_environment(package: Package) -> Environment:
    """Layer the package's `bench` group over the workspace, which stays free of peers."""
    home = ROOT / ".tools" / "bench" / package.name
    environment = Environment(home)
    site = Path(environment.output("import sysconfig; print(sysconfig.get_path('purelib'))"))
    workspace = sysconfig.get_path("purelib")
    (site / "workspace.pth").write_text(f"import site; site.addsitedir({workspace!r})\n")

    peers = package.group("bench")
    stamp = home / "peers.txt"
    if peers and not (stamp.exists() and stamp.read_text().splitlines() == peers):
        environment.install(*peers, constraints=[pin for pin in pins() if pin.startswith("torch=")])
        stamp.write_text("\n".join(peers))
    return environment


def main(arguments: list[str]) -> int:
    known = packages()
    parser = argparse.ArgumentParser(prog="tools/run bench", description=__doc__)
    parser.add_argument("package", choices=list(known))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the benchmark")
    options = parser.parse_args(arguments)

    package = known[options.package]
    script = package.path / "benchmarks" / "run.py"
    return subprocess.call([peer_environment(package).python, str(script), *options.arguments])


if __name__ == "__main__":
    exit_with(main)
