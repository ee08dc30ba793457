"""How numbers, shapes and names are spelled in every format."""

import re
from collections.abc import Iterable

from graph_logger.graph import Finding, Node, Shape

FINDING_TITLES = {
    "unused_parameter": "Unused parameter",
    "detached_parameter": "Detached parameter",
    "unregistered_parameter": "Unregistered parameter",
    "detached_path": "Detached path",
    "uncalled_module": "Uncalled module",
    "lost_edge": "Lost edge",
}

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out the characters that XML forbids or a terminal would act on."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shape_text(shape: Shape) -> str:
    """Such as "2×16×64"."""
    return "×".join("?" if size is None else str(size) for size in shape) or "scalar"


def outputs_text(node: Node) -> str:
    """The shape and dtype of each output of a node."""
    return ", ".join(f"{shape_text(output.shape)} {output.dtype}" for output in node.outputs)


def short_number(number: int) -> str:
    """Such as "950", "1.25K" or "6.74G"."""
    value = float(number)
    for unit in ("", "K", "M", "G", "T"):
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}P"


def counted(number: int, noun: str) -> str:
    """Such as "1 op" or "1,900 ops"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def grouped(findings: Iterable[Finding]) -> dict[tuple[str, str], list[Finding]]:
    """The findings that say the same, under their title and message."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        title = FINDING_TITLES.get(finding.kind, finding.kind)
        groups.setdefault((title, finding.message), []).append(finding)
    return groups
