"""The `graph-logger` command."""

import argparse
import dataclasses
import io
import json
import os
import sys
from collections.abc import Sequence

from graph_logger import Graph, __version__, diff
from graph_logger.formats.table import to_table
from graph_logger.formats.wording import counted, printable


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 when done, 1 if the graphs differ, and 2 on bad input."""
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every console has "×".
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"graph-logger: {printable(message)}", file=sys.stderr)
        return 2
    return status


def _show(options: argparse.Namespace) -> int:
    graph = Graph.load(options.graph)
    if not options.json:
        print(to_table(graph, options.depth))
        return 0
    summary = {
        "name": graph.name,
        "nodes": len(graph.nodes),
        "edges": len(graph.edges),
        "parameter_count": graph.parameter_count,
        "flops": graph.flops,
        "modules": [{"name": module.name, "type": module.type} for module in graph.modules],
        "findings": [dataclasses.asdict(finding) for finding in graph.findings],
    }
    print(json.dumps(summary, indent=2))
    return 0


def _render(options: argparse.Namespace) -> int:
    path = Graph.load(options.graph).save(options.output, depth=options.depth)
    print(json.dumps({"output": str(path)}) if options.json else path)
    return 0


def _diff(options: argparse.Namespace) -> int:
    before, after = Graph.load(options.before), Graph.load(options.after)
    changes = diff(before, after, shapes=not options.ignore_shapes)
    if options.json:
        found = [dataclasses.asdict(change) for change in changes]
        print(json.dumps({"same": not changes, "changes": found}, indent=2))
    elif changes:
        print(*changes, counted(len(changes), "difference"), sep="\n")
    else:
        print("The graphs are the same.")
    return 1 if changes else 0


def _depth(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, but got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="graph-logger",
        description="Show, draw and compare the model graphs that graph-logger saved as JSON.",
        epilog="Exit codes: 0 done, 1 the graphs differ, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    show = commands.add_parser("show", help="print the module table and the findings")
    show.set_defaults(run=_show)
    render = commands.add_parser("render", help="draw the graph as HTML, SVG or DOT")
    render.set_defaults(run=_render)
    for command in (show, render):
        command.add_argument("graph", help="a graph's .json file")
        command.add_argument("--depth", type=_depth, help="levels to open below the top one")
    render.add_argument("-o", "--output", required=True, help="an .html, .svg, .dot or .json file")

    compare = commands.add_parser("diff", help="list what changed between two graphs")
    compare.set_defaults(run=_diff)
    compare.add_argument("before", help="the first graph's .json file")
    compare.add_argument("after", help="the second graph's .json file")
    compare.add_argument(
        "--ignore-shapes",
        action="store_true",
        help="leave out the nodes' shapes and arguments, as for batches of different sizes",
    )
    for command in (show, render, compare):
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser
