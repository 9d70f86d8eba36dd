"""Laying out the tables that profiles and explanations print."""

from collections.abc import Sequence
from itertools import zip_longest


def columns(rows: Sequence[Sequence[str]], left: int) -> str:
    """Align rows of cells: the first ``left`` columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < left else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def in_bytes(count: int) -> str:
    """Return a size in the largest binary unit that it fills."""
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{count} B"
