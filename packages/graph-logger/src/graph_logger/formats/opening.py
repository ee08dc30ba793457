"""Chooses which boxes of an outline a picture shows open."""

from graph_logger.formats.outline import Box

_OVERVIEW_BOXES = 48


def opened_to_depth(root: Box, depth: int) -> set[Box]:
    """The boxes to draw open so that `depth` levels below the top show."""
    opened = {root}
    level = [root]
    for _ in range(depth):
        level = [child for box in level for child in box.children if child.children]
        if not level:
            break
        opened.update(level)
    return opened


def opened_at_top(root: Box) -> set[Box]:
    """The top level, and through any wrapper around most of the model or around one repeat."""
    opened = {root}
    box = root
    shown = len(root.children)
    while box.children:
        box = max(box.children, key=lambda child: len(child.nodes))
        shown += len(box.children)
        if not _worth_opening(box) or len(box.nodes) < 0.7 * len(root.nodes):
            break
        if shown > _OVERVIEW_BOXES and len(opened) > 1:
            break
        opened.add(box)
    shown_boxes = [child for outer in opened for child in outer.children]
    return opened | {box for box in shown_boxes if [c.kind for c in box.children] == ["repeat"]}


def opened_around(root: Box, node: int) -> set[Box]:
    """The boxes to draw open so that this node shows."""
    opened = set()
    box = root
    while box.children:
        opened.add(box)
        box = next(child for child in box.children if node in child.nodes)
    return opened


def folded_to(root: Box, opened: set[Box], limit: int) -> set[Box]:
    """Close the deepest levels of `opened`, until at most `limit` boxes show."""
    kept = {root}
    level = [root]
    shown = len(root.children)
    while level := [child for box in level for child in box.children if child in opened]:
        shown += sum(len(box.children) for box in level)
        if shown > limit:
            break
        kept.update(level)
    return kept


def opened_within(root: Box, budget: int, *, repeats_too: bool = False) -> set[Box]:
    """Open whole levels, from the top down, for as long as at most `budget` boxes show."""
    opened = opened_at_top(root) if root.module and not root.module.name else {root}
    shown = sum(len(box.children) for box in opened)
    level = [child for box in opened for child in box.children if child not in opened]
    while level:
        level = [
            box
            for box in level
            if _worth_opening(box) or (repeats_too and box.kind in ("repeat", "part"))
        ]
        shown += sum(len(box.children) for box in level)
        if shown > budget:
            break
        opened.update(level)
        level = [child for box in level for child in box.children]
    return opened


def _worth_opening(box: Box) -> bool:
    return box.kind == "module" and not box.plain
