"""Finds the stretches of a sequence that repeat."""

from collections.abc import Callable, Hashable, Iterator, Sequence

MAX_PERIOD = 200


def repeats(
    tokens: Sequence[Hashable], worthwhile: Callable[[int, int, int], bool]
) -> Iterator[tuple[int, int, int]]:
    """Cover the tokens, left to right, with (start, period, count). A lone token has count 1.

    At each place the repeat that covers most wins, and of those the one with the shortest period.

    >>> list(repeats("xababab", lambda start, period, count: True))
    [(0, 1, 1), (1, 2, 3)]
    """
    following: list[int | None] = [None] * len(tokens)
    latest: dict[Hashable, int] = {}
    for position in reversed(range(len(tokens))):
        following[position] = latest.get(tokens[position])
        latest[tokens[position]] = position

    start = 0
    while start < len(tokens):
        best = (1, 1)
        again = following[start]
        while again is not None and again - start <= MAX_PERIOD:
            period = again - start
            if best[1] == 1 or period % best[0] or period >= best[0] * best[1]:
                count = _count(tokens, start, period)
                longer = period * count > best[0] * best[1]
                if count > 1 and longer and worthwhile(start, period, count):
                    best = (period, count)
            again = following[again]
        yield (start, *best)
        start += best[0] * best[1]


def _count(tokens: Sequence[Hashable], start: int, period: int) -> int:
    end = start + period
    while end < len(tokens) and tokens[end] == tokens[end - period]:
        end += 1
    return (end - start) // period
