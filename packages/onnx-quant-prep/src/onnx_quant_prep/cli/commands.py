"""The command's subcommands and flags."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn, get_args

from onnx_quant_prep import __version__
from onnx_quant_prep.api import analyze, quantize
from onnx_quant_prep.errors import InputError, suggestion
from onnx_quant_prep.io.model_folder import find_model
from onnx_quant_prep.measure.classes import EVERY_OUTPUT
from onnx_quant_prep.options import Selectors
from onnx_quant_prep.report.inspection import inspect_model, render_inspection
from onnx_quant_prep.report.text import render_ranking
from onnx_quant_prep.rewrite.scheme import Format

_SELECTORS = {
    "--exclude": ("NAME", "leave nodes with this name in float (* and ? match any)"),
    "--exclude-module": ("PATH", "leave this PyTorch module in float"),
    "--exclude-op": ("TYPE", "leave this operator type in float"),
    "--include": ("NAME", "quantize only nodes with this name"),
}
# What the parser holds beside the keywords of `analyze` and `quantize`.
_OWN = ("command", "parser", "repeated", "json", "quiet")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. `{self.prog} --help` lists the options.")


class _Once(argparse.Action):
    """A file to read. A second one would silently take the place of the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, options: Any, value: Any, flag: str | None = None
    ) -> None:
        if getattr(options, self.dest) is not None:
            options.repeated = flag
        setattr(options, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="onnx-quant-prep",
        description="Find the fastest INT8 ONNX model that meets your accuracy target.",
        epilog="Exit codes: 0 done, 1 the target is not met, 2 bad input, 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a flag is added.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(parser=sub, repeated=None)
        sub.add_argument("model", help="the float .onnx file or its folder; never changed")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        group = sub.add_argument_group("selecting nodes (all but --config may be repeated)")
        group.add_argument("--config", action=_Once, metavar="FILE", help="passes, in TOML or JSON")
        for flag, (metavar, text) in _SELECTORS.items():
            group.add_argument(flag, action="append", metavar=metavar, help=text)
        return sub

    inspect = command("inspect", "List the inputs, outputs and nodes that could be quantized.")
    inspect.add_argument("--all", action="store_true", help="list every node")
    _search_options(command("analyze", "Rank the nodes and trace accuracy against speed."), True)
    write = command("quantize", "Write the fastest INT8 model that meets the target.")
    write.add_argument(
        "-o", "--output", required=True, metavar="PATH", help="the file or folder to write"
    )
    _search_options(write, False)
    write.add_argument("--recipe", action=_Once, metavar="FILE", help="repeat a saved decision")
    write.add_argument("--save-recipe", metavar="FILE", help="save the decision as JSON")
    return parser


def _search_options(parser: argparse.ArgumentParser, needs_data: bool) -> None:
    add = parser.add_argument_group("samples").add_argument
    forms = "real inputs: text, a table, .npz, .npy, or a folder of these, images or recordings"
    add("--data", action=_Once, required=needs_data, metavar="PATH", help=forms)
    add("--column", action="append", metavar="NAME", help="the text's column; twice for a pair")
    add("--tokenizer", action=_Once, metavar="FILE", help="tokenizer.json, if not beside the model")
    add("--preprocessor-config", action=_Once, metavar="FILE", help="the same for images, sound")
    add("--batch-size", type=int, metavar="N", help="rows in a batch (default: 8, or 1 with state)")
    add(
        "--state", action="append", metavar="OUTPUT:INPUT", help="feed this output back; repeatable"
    )
    steps = "the most steps between two resets of that state (default: it is never reset)"
    add("--longest-stream", type=int, metavar="STEPS", help=steps)

    add = parser.add_argument_group("targets (all given must hold; default: 30 dB)").add_argument
    add("--min-agreement", type=float, metavar="SHARE", help="least top-1 agreement, such as 0.95")
    add("--max-kl", type=float, metavar="NATS", help="largest mean KL divergence, such as 0.05")
    add("--min-cosine", type=float, metavar="COSINE", help="least mean cosine, such as 0.995")
    add("--min-sqnr", type=float, metavar="DB", help="least signal-to-noise ratio, such as 30")
    names = "the outputs that count, separated by commas or spaces (default: all but the state)"
    add("--outputs", action="extend", nargs="+", metavar="NAME", help=names)
    axis = "the axis of the classes, or none, where the graph does not show it; repeatable"
    add("--class-axis", action="append", metavar="[OUTPUT=]AXIS", help=axis)
    positions = "where the classes lie on that axis, such as 4:84 in a detector's rows; repeatable"
    add("--class-range", action="append", metavar="[OUTPUT=]START:STOP", help=positions)

    add = parser.add_argument_group("the search").add_argument
    formats = "integer (default), ort for ONNX Runtime's own operators too, or qdq for TensorRT"
    add("--format", choices=get_args(Format), help=formats)
    add("--optimize", choices=["speed", "size"], help="what to make best (default: speed)")
    add(
        "--batch-independent",
        action=argparse.BooleanOptionalAction,
        help="no row's result depends on its batch (default: on)",
    )
    add("--skip-padding", action="store_true", help="allow zeros at an output's padded positions")
    add("--time-budget", type=float, metavar="SECONDS", help="stop with the best result so far")
    add("--threads", type=int, default=1, metavar="N", help="threads to time with (default: 1)")
    add("--assume-vnni", action="store_true", help="full 8-bit weights; wrong on x86 without VNNI")

    parser.add_argument("--report", metavar="FILE", help="write an HTML report")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def _names(words: list[str] | None) -> list[str] | None:
    return words and [name.strip() for word in words for name in word.split(",") if name.strip()]


def _state(pairs: list[str] | None) -> dict[str, str] | None:
    """TensorFlow's names end in a colon and a number, as in `next:0:state:0`."""
    state = {}
    for pair in pairs or ():
        found = re.fullmatch(r"(.+?(?::\d+)?)(?<!:):(?!:)(.+)", pair)
        if found is None or found[1] in state:
            raise InputError(f"--state takes OUTPUT:INPUT, once for each output, not {pair!r}.")
        state[found[1]] = found[2]
    return state or None


def _check_flags(options: argparse.Namespace, unknown: list[str]) -> None:
    if unknown:
        word = next((each for each in unknown if each.startswith("-")), unknown[0]).split("=")[0]
        flags = re.findall(r"--[\w-]+", options.parser.format_help())
        raise InputError(
            f"{options.command} does not take {word!r}.{suggestion(word, flags)} "
            f"`onnx-quant-prep {options.command} --help` lists the options."
        )
    if options.repeated:
        remedy = "Put the files in one folder" if options.repeated == "--data" else "Give one file"
        raise InputError(f"{options.repeated} is given more than once. {remedy}.")


def _class_axes(words: list[str] | None) -> dict[str, int | None]:
    found = _by_output(words, r"(-?\d+|none)", "--class-axis takes AXIS or OUTPUT=AXIS, such as 1")
    return {name: None if axis == "none" else int(axis) for name, (axis,) in found.items()}


def _class_ranges(words: list[str] | None) -> dict[str, tuple[int, int]]:
    rule = "--class-range takes START:STOP or OUTPUT=START:STOP, such as 4:84"
    found = _by_output(words, r"(\d+):(\d+)", rule)
    return {name: (int(start), int(stop)) for name, (start, stop) in found.items()}


def _by_output(words: list[str] | None, pattern: str, rule: str) -> dict[str, tuple[str, ...]]:
    found = {}
    for word in words or ():
        name, _, value = word.rpartition("=")
        if (match := re.fullmatch(pattern, value.strip().lower())) is None:
            raise InputError(f"{rule}, not {word!r}.")
        found[name or EVERY_OUTPUT] = match.groups()
    return found


def execute(arguments: Sequence[str]) -> tuple[dict[str, Any], str]:
    """Do what the arguments ask, and give the result as data and as text."""
    options, unknown = _parser().parse_known_args(arguments)
    _check_flags(options, unknown)
    given = {k: value for k, value in vars(options).items() if k not in _OWN and value is not None}
    if options.command == "inspect":
        source = find_model(options.model)
        passes = Selectors.among(given).passes()
        if source.encoder is not None:
            raise InputError(f"inspect takes one model. Name {source.encoder} or {source.path}.")
        facts = inspect_model(source.path, passes, every_node=options.all)
        return facts, render_inspection(facts)
    given |= {
        "outputs": _names(options.outputs),
        "state": _state(options.state),
        "class_axis": _class_axes(options.class_axis),
        "class_range": _class_ranges(options.class_range),
        "progress": not options.quiet,
    }
    if options.command == "analyze":
        found = analyze(**given)
        return found.to_dict(), f"{render_ranking(found)}\n\n{found}"
    result = quantize(**given)
    return result.to_dict() | {"output": options.output}, f"{result}\n\nWrote {options.output}"
