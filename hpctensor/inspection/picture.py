"""``ht.visualize``: drawing, as text, which rank holds which part of a tensor."""

from collections.abc import Sequence
from itertools import islice, product
from math import prod
from typing import TypeVar

from hpctensor.core.distribute import print0
from hpctensor.core.tensor import DTensor
from hpctensor.layout.grid import rank_list
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import EMPTY

T = TypeVar("T")

_MOST_ROWS, _MOST_COLUMNS, _MOST_PANELS, _MOST_ADDENDS = 8, 6, 4, 4


def visualize(tensor: DTensor | DTensorSpec, *, show: bool = True) -> str:
    """Draw which ranks hold each part of a tensor, or of a spec. Nothing communicates.

    Rows and columns are ranges of indices, in order. A cell lists the ranks that hold replicas of
    it, with ``+`` between the addends of a Partial tensor. Further sharded dims become panels.
    The text is returned and, with ``show``, printed on the first rank.
    """
    spec = tensor.spec if isinstance(tensor, DTensor) else tensor
    if not isinstance(spec, DTensorSpec):
        raise TypeError(f"ht.visualize takes a tensor or a spec, not a {type(tensor).__name__}")
    lines = [f"{spec.dtype} {spec.shape} {list(spec.placements)} on {spec.mesh}"]
    lines += _panels(spec) if spec.size else []
    lines += _bystanders(spec)
    text = "\n".join(lines)
    if show:
        print0(text)
    return text


def _panels(spec: DTensorSpec) -> list[str]:
    cut = [dim for dim, split in enumerate(spec.splits) if split.axes]
    whole = [dim for dim in range(spec.ndim) if dim not in cut]
    drawn = sorted((cut[::-1] + whole)[:2])
    stacked = [dim for dim in cut if dim not in drawn]
    choices = [spec.splits[dim].ascending for dim in stacked]
    lines = []
    for parts in islice(product(*choices), _MOST_PANELS):
        fixed = dict(zip(stacked, parts, strict=True))
        if spec.ndim > 2:
            names = {dim: _range(spec, dim, part) for dim, part in fixed.items()}
            names |= dict(zip(drawn, ("rows", "columns"), strict=True))
            lines.append(f"[{', '.join(names.get(dim, ':') for dim in range(spec.ndim))}]")
        lines += _grid(spec, drawn, fixed)
    if (more := prod(map(len, choices)) - _MOST_PANELS) > 0:
        lines.append(f"and {more} more such panels")
    return lines


def _grid(spec: DTensorSpec, drawn: list[int], fixed: dict[int, int]) -> list[str]:
    def heads(dim: int | None, most: int) -> list[tuple[str, dict[int, int] | None]]:
        if dim is None:
            return [("", {})]
        return [
            ("...", None) if part is None else (_range(spec, dim, part), {dim: part})
            for part in _abridged(spec.splits[dim].ascending, most)
        ]

    down, across = [None, None, *drawn][-2:]
    rows, columns = heads(down, _MOST_ROWS), heads(across, _MOST_COLUMNS)
    cells = [
        ["..." if a is None or b is None else _holders(spec, fixed | a | b) for _, b in columns]
        for _, a in rows
    ]
    titles, margin = [title for title, _ in columns], max(len(title) for title, _ in rows)
    widths = [max(map(len, column)) for column in zip(titles, *cells, strict=True)]

    def line(label: str, texts: list[str], wall: str) -> str:
        inner = wall.join(f" {text:^{width}} " for text, width in zip(texts, widths, strict=True))
        return f"{label:>{margin}} {wall}{inner}{wall}".rstrip()

    rule = f"{'':{margin}} +{'+'.join('-' * (width + 2) for width in widths)}+"
    lines = [line("", titles, " ")] * bool(drawn) + [rule]
    for (label, _), texts in zip(rows, cells, strict=True):
        lines += [line(label, texts, "|"), rule]
    return lines


def _abridged(items: Sequence[T], most: int) -> list[T | None]:
    """Return the items, with None in place of the middle ones if there are too many."""
    return [*items] if len(items) <= most else [*items[: most // 2], None, items[-1]]


def _range(spec: DTensorSpec, dim: int, part: int) -> str:
    return "{}:{}".format(*spec.splits[dim].ranges[part])


def _holders(spec: DTensorSpec, parts: dict[int, int]) -> str:
    mesh = spec.mesh
    first = sum(mesh.offsets(spec.splits[dim].axes)[part] for dim, part in parts.items())
    copies = mesh.offsets(
        a for a in range(mesh.ndim) if a not in (*spec.tiling.axes, *spec.partial)
    )
    addends = mesh.offsets(spec.partial)
    form = "({})" if len(addends) > 1 and len(copies) > 1 else "{}"
    return " + ".join(
        "..."
        if addend is None
        else form.format(rank_list((mesh.ids[first + addend + copy] for copy in copies), 4))
        for addend in _abridged(addends, _MOST_ADDENDS)
    )


def _bystanders(spec: DTensorSpec) -> list[str]:
    mesh = spec.mesh
    idle = [
        rank
        for position, rank in enumerate(mesh.ids)
        if any(
            split.ranges[mesh.part(split.axes, mesh.coordinate_of(position))] == EMPTY
            for split in spec.splits
        )
    ]
    everyone = mesh.context.world_ranks if hasattr(mesh, "context") else ()
    outside = set(range(len(everyone))) - set(mesh.ids)
    named = ("empty blocks", idle), ("outside the mesh", outside)
    return [f"{what}: {rank_list(ranks)}" for what, ranks in named if ranks]
