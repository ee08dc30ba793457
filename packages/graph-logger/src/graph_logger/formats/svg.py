"""A still picture, drawn by the viewer's own code in an embedded JavaScript engine."""

from graph_logger.formats.opening import (
    folded_to,
    opened_around,
    opened_at_top,
    opened_to_depth,
    opened_within,
)
from graph_logger.formats.outline import Box, outline
from graph_logger.formats.resources import asset, drawing_script, themed
from graph_logger.formats.scene import Scene
from graph_logger.graph import Graph

MAX_BOXES = 400
"""The most boxes that a picture shows, whatever depth is asked for."""

_MAIN_BOXES = 60
_INSET_BOXES = 30
_MAX_INSETS = 4


def to_svg(graph: Graph, depth: int | None = None) -> str:
    """The model opened to `depth`; or as far as stays readable, beside one block of each repeat."""
    import dukpy  # type: ignore[import-untyped]

    root = outline(graph)
    if depth is not None:
        opened = opened_to_depth(root, depth)
        repeats = []
    else:
        opened = opened_at_top(root)
        if not _repeats_to_show(root, opened):
            opened = opened_within(root, _MAIN_BOXES)
        repeats = _repeats_to_show(root, opened)
        if graph.nodes and graph.nodes[-1].error:
            opened |= opened_around(root, graph.nodes[-1].id)
    wanted = opened
    opened = folded_to(root, opened, MAX_BOXES)
    remark = "" if opened == wanted else f" · folded to at most {MAX_BOXES} boxes"
    scene = Scene(graph, root)
    insets = []
    for repeat in repeats:
        block = repeat.children[0]
        opened |= opened_within(block, _INSET_BOXES)
        insets.append({"box": scene.ids[block], "title": f"1 of {repeat.count}"})
    data = scene.data(opened)
    data["headline"] += remark
    markup: str = dukpy.evaljs(
        f"var window = globalThis;\n{drawing_script()}\n"
        "stillPicture(dukpy.scene, dukpy.insets, dukpy.style)",
        scene=data,
        insets=insets,
        style=themed(asset("picture.css")),
    )
    return markup


def _repeats_to_show(root: Box, opened: set[Box]) -> list[Box]:
    shown = [child for box in root.walk() if box in opened for child in box.children]
    repeats = [
        box
        for box in shown
        if box.kind == "repeat"
        and not box.children[0].plain
        and any(inner.kind == "op" for inner in box.children[0].walk())
        and box.children[0].children
    ]
    largest = sorted(repeats, key=lambda box: -len(box.nodes))[:_MAX_INSETS]
    return [box for box in repeats if box in largest]
