"""Who computes which (query, head) pairs of the shared frames.

The heads are laid end to end and cut into one equal part a rank. A cut that falls inside a head splits its queries.
A rank receives a window of whole heads that covers its part; all windows are equally wide, so messages are too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_ascend_vit.planning.plan import Frame


class Piece(NamedTuple):
    """A rectangle of attention. Queries are rows of the shared frames laid end to end."""

    heads: range
    queries: range


def window_heads(heads: int, ranks: int) -> int:
    return max(-(-(rank + 1) * heads // ranks) - rank * heads // ranks for rank in range(ranks))


def window(heads: int, ranks: int, rank: int) -> range:
    width = window_heads(heads, ranks)
    first = min(rank * heads // ranks, heads - width)
    return range(first, first + width)


def pieces(shared: Sequence[Frame], heads: int, ranks: int, rank: int) -> list[Piece]:
    """At most three: the end of one head, whole heads, and the start of another."""
    patches = sum(frame.patches for frame in shared)
    (first, start), (last, stop) = (divmod(boundary * heads, ranks) for boundary in (rank, rank + 1))
    start, stop = (_query_at(shared, part, ranks) for part in (start, stop))
    if first == last:
        found = [Piece(range(first, first + 1), range(start, stop))]
    else:
        first_whole = first + (start > 0)
        found = [
            Piece(range(first, first_whole), range(start, patches)),
            Piece(range(first_whole, last), range(patches)),
            Piece(range(last, last + 1), range(stop)),
        ]
    return [piece for piece in found if piece.heads and piece.queries]


def piece_heads(heads: int, ranks: int) -> tuple[int, ...]:
    """Every number of heads that a piece can have. A frame is either long enough for a head to be cut, or not."""
    batches = [[Frame(0, patches, 1, patches)] for patches in (1, ranks)]
    counts = {len(one.heads) for batch in batches for rank in range(ranks) for one in pieces(batch, heads, ranks, rank)}
    return tuple(sorted(counts))


def _query_at(shared: Sequence[Frame], part: int, parts: int) -> int:
    """The query before which lies part / parts of a head's arithmetic. A query costs its frame's length."""
    pairs = sum(frame.patches**2 for frame in shared) * part // parts
    query = 0
    for frame in shared:
        if pairs < frame.patches**2:
            return query + pairs // frame.patches
        pairs -= frame.patches**2
        query += frame.patches
    return query
