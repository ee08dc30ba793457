"""A longest common subsequence, in near-linear time when the sequences are alike."""

from collections.abc import Hashable, Sequence

_MAX_STEPS = 1_000_000
_STEPS_PER_ITEM = 16
_PIECE = 64

Pairs = list[tuple[int, int]]
# The last run of equal items on a path as (start in a, start in b, length), and the path before.
_Path = tuple[int, int, int, "_Path | None"]


def align(a: Sequence[Hashable], b: Sequence[Hashable]) -> Pairs:
    """The positions of the items that both sequences keep, in order.

    The result is a longest one unless finding that takes over a million steps, as it does from
    about a thousand removals together with as many insertions. Then matching pieces of the
    two sequences are aligned one by one.

    >>> align("abcabc", "abxcbc")
    [(0, 0), (1, 1), (2, 3), (4, 4), (5, 5)]
    """
    shared = {item: number for number, item in enumerate(set(a).intersection(b))}
    places_a, places_b = ([i for i, item in enumerate(s) if item in shared] for s in (a, b))
    x, y = [shared[a[i]] for i in places_a], [shared[b[j]] for j in places_b]
    pairs = _longest(x, y, _MAX_STEPS + _STEPS_PER_ITEM * (len(x) + len(y)))
    if pairs is None:
        pairs = []
        count = max(len(x), len(y)) // _PIECE + 1
        for piece in range(count):
            i, j = piece * len(x) // count, piece * len(y) // count
            xs = x[i : (piece + 1) * len(x) // count]
            ys = y[j : (piece + 1) * len(y) // count]
            pairs += [(i + p, j + q) for p, q in _longest(xs, ys, _MAX_STEPS) or ()]
    return [(places_a[i], places_b[j]) for i, j in pairs]


def _longest(a: list[int], b: list[int], steps: int) -> Pairs | None:
    """The O(NP) method of Wu, Manber, Myers and Miller, or None once it runs out of steps.

    Round p finds how far each diagonal (j - i) gets with p items of the shorter sequence left out.
    """
    if len(a) > len(b):
        swapped = _longest(b, a, steps)
        return None if swapped is None else [(i, j) for j, i in swapped]
    excess = len(b) - len(a)
    unreached = (-1, None)
    reached: dict[int, tuple[int, _Path | None]] = {}
    left_out = 0
    while reached.get(excess, unreached)[0] < len(b):
        for diagonal in [*range(-left_out, excess), *range(excess + left_out, excess - 1, -1)]:
            below, above = (
                reached.get(diagonal - 1, unreached),
                reached.get(diagonal + 1, unreached),
            )
            start, path = (below[0] + 1, below[1]) if below[0] + 1 > above[0] else above
            j = start
            while j < len(b) and j - diagonal < len(a) and a[j - diagonal] == b[j]:
                j += 1
            reached[diagonal] = (
                j,
                (start - diagonal, start, j - start, path) if j > start else path,
            )
            steps -= 1 + j - start
        if steps < 0:
            return None
        left_out += 1
    pairs = []
    path = reached[excess][1]
    while path is not None:
        i, j, length, path = path
        pairs += [(i + k, j + k) for k in reversed(range(length))]
    return pairs[::-1]
