"""The rows to rank the nodes on.

A classifier's error sits in the few rows near its decision boundary. An even sample that misses
them understates the error many times over, and ranks the nodes by what does not matter.
"""

import numpy as np

from onnx_quant_prep.data.batching import Piece, blocks
from onnx_quant_prep.data.split import Batches
from onnx_quant_prep.errors import ModelRunError
from onnx_quant_prep.measure.evaluator import SEARCH_ROWS, Evaluator
from onnx_quant_prep.measure.fidelity import powers
from onnx_quant_prep.model import Array
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.runtime.session import Session


def worst_rows(evaluator: Evaluator, probe: Model, rows: int) -> list[Piece]:
    """Batches with about `rows` of the search's rows: those that `probe` gets most wrong."""
    half = evaluator.samples.search
    errors = _row_errors(evaluator, probe, half, half.spread(SEARCH_ROWS))
    size = max(half.rows)
    count = max(1, round(rows / size))
    if evaluator.samples.shuffled and all(half.row_names[n] for n in errors):
        ranked = sorted((-error, n, row) for n in errors for row, error in enumerate(errors[n]))
        worst = (
            half.piece(n).take(np.array([row])) for _, n, row in ranked[: min(rows, size * count)]
        )
        pieces = list(blocks(worst, size))
        if len(pieces) <= count:  # Rows of different lengths would need more batches.
            return pieces
    return [half.piece(n) for n in sorted(errors, key=lambda n: -errors[n].sum())[:count]]


def _row_errors(
    evaluator: Evaluator, model: Model, half: Batches, positions: list[int]
) -> dict[int, Array]:
    """By position, each row's noise over the signal of all rows, on its worst output slice."""
    session = Session(model, arena=True)
    found = {}
    for n in (position for position in positions if half.rows[position]):
        feed = half.feeds[n]
        try:
            found[n] = powers(
                evaluator.parts, half.expected[n], session.run(feed), half.rows[n], feed
            )
        except ModelRunError:  # Rounding changed a shape or an index that a node rejects.
            found[n] = np.ones((2, half.rows[n], len(evaluator.parts)))
    signal = np.maximum(np.sum([each[0].sum(axis=0) for each in found.values()], axis=0), 1e-150)
    return {position: (each[1] / signal).max(axis=1) for position, each in found.items()}
