"""A convolution and its two gradients: three bilinear operators that are each other's derivatives.

They lay their work out alike. Each rank has some positions of the result, and the range of the
image that these read: two of the operators fetch that range, and the third adds it back.
"""

import math
from collections.abc import Hashable
from typing import Any

from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split, box_shape
from hpctensor.nn.functional.windows import Reach, mapped, resized
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array
from hpctensor_kernels.cpu.convolution import products
from hpctensor_kernels.portable import portable
from hpctensor_kernels.windows import Sizes, Window


def _cuts(sizes: Sizes, given: dict[str, DTensorSpec]) -> dict[Hashable, Split]:
    """Choose a split for each factor, given two of "image", "weight" and "output".

    The planner sees them as a product: an image by positions, and grouped channels by groups.
    """
    space, groups = range(len(sizes.windows)), sizes.groups
    inputs, outputs = ("inputs", "outputs") if groups == 1 else ("groups", "groups")
    labels = {
        "image": ("batch", inputs, *space),
        "weight": (outputs, inputs, "taps") if groups == 1 else (outputs, "taps"),
        "output": ("batch", outputs, *space),
    }
    taps = math.prod(sizes.weight[2:]) * (1 if groups == 1 else sizes.inputs * sizes.outputs)

    def by_group(spec: DTensorSpec, dim: int) -> Split:
        split, each = spec.splits[dim], spec.shape[dim] // groups
        if groups == 1:
            return split
        if each and not (split.table % each).any():
            return split.scaled(1, each)
        return Split.balanced(spec.mesh, split.axes, groups)

    seen = []
    for role, spec in given.items():
        if role == "weight":
            splits = [by_group(spec, 0), *[spec.splits[1]] * (groups == 1), Split.whole(taps)]
        else:
            sides = zip(spec.splits[2:], sizes.windows, strict=True)
            positions = (resized(spec.mesh, side, w.positions) for side, w in sides)
            splits = [spec.splits[0], by_group(spec, 1), *positions]
        seen.append(spec.replace(splits=splits, partial=()))
    (made,) = labels.keys() - given.keys()
    rule = Rule(tuple(labels[role] for role in given), labels[made], frozenset({"taps"}))
    chosen = choose(rule, seen, seen[0].dtype, extents={"taps": taps}).operands
    return {
        label: split
        for names, spec in zip(rule.operands, chosen, strict=True)
        for label, split in zip(names, spec.splits, strict=True)
    }


def _read(positions: Split, w: Window, border: str | None) -> Split:
    """Return the elements that ranges of positions read, with those that their margins copy."""

    def reach(start: Any, stop: Any) -> tuple[Any, Any]:
        low, high, n = w.bounds(start)[0], w.bounds(stop - 1)[1], w.extent
        if border == "reflect":
            return low.clip(None, 2 * n - 1 - high), high.clip(1 - low)
        if border == "replicate":
            return low.clip(None, n - 1), high.clip(1)
        return (low, high) if border else (low.clip(0, n), high.clip(0, n))

    return mapped(positions, reach)


class _Layout:
    """The specs in which the three tensors meet, and this rank's share of the work."""

    def __init__(
        self, sizes: Sizes, border: str | None, like: DTensorSpec | None, **given: DTensorSpec
    ) -> None:
        cuts, some = _cuts(sizes, given), next(iter(given.values()))
        mesh, windows, batch = some.mesh, sizes.windows, cuts["batch"]
        if sizes.groups == 1:
            groups, inputs, outputs = Split.whole(1), cuts["inputs"], cuts["outputs"]
            channels, filters = inputs, outputs
        else:
            groups, inputs, outputs = cuts["groups"], *map(Split.whole, sizes[2:4])
            channels, filters = groups.scaled(sizes.inputs), groups.scaled(sizes.outputs)
        positions = [cuts[dim] for dim in range(len(windows))]
        sides, read = [], []
        for dim, (split, w) in enumerate(zip(positions, windows, strict=True), 2):
            fits = like is not None and like.splits[dim].axes == split.axes
            sides.append(like.splits[dim] if like and fits else resized(mesh, split, w.extent))
            # The kernels pad with zeros themselves, so they can take a dim that is whole as it is.
            read.append(_read(split, w, border) if border or len(split.table) > 1 else sides[-1])
        taps = (Split.whole(w.taps) for w in windows)
        self.image = DTensorSpec.of(mesh, (batch, channels, *sides), some.dtype)
        self.weight = DTensorSpec.of(mesh, (filters, inputs, *taps), some.dtype)
        self.output = DTensorSpec.of(mesh, (batch, filters, *positions), some.dtype)
        self.reach = Reach(self.image, (batch, channels, *read), border)
        mine = tuple(
            w._replace(
                before=w.before + low - start * w.stride, positions=stop - start, extent=high - low
            )
            for w, (start, stop), (low, high) in zip(
                windows, self.output.box[2:], self.reach.box[2:], strict=True
            )
        )
        counts = box_shape(tuple(split.mine(mesh) for split in (batch, groups, inputs, outputs)))
        local = Sizes(counts[0], counts[1], counts[2], counts[3], mine)
        #: None if this rank has nothing to multiply.
        self.kernels: Any = None
        if 0 not in (*local.image, *local.output):
            self.kernels = portable(products, mesh.backend)(local, some.dtype)
        self._axes = {*self.image.tiling.axes, *self.output.tiling.axes}

    def summed(self, result: DTensorSpec) -> DTensorSpec:
        """Return a result's spec, which is Partial along the mesh axes that cut the others only."""
        return result.replace(partial=self._axes - set(result.tiling.axes))

    def zeros(self, shape: tuple[int, ...]) -> Array:
        """Return what a rank with nothing to multiply contributes."""
        return self.image.mesh.backend.xp.zeros(shape, self.image.dtype)


@operator("convolution")
def CONVOLUTION(
    x: DTensorSpec,
    weight: DTensorSpec,
    bias: DTensorSpec | None,
    *,
    sizes: Sizes,
    border: str | None,
) -> Plan:
    """Correlate images with a weight, and add a bias of shape ``(channels, 1, ...)``."""
    at = _Layout(sizes, border, x, image=x, weight=weight)
    result = at.summed(at.output)
    # Of the addends of a Partial result, one gets the bias.
    adds = bias is not None and x.mesh.rank is not None and not x.mesh.part(result.partial)

    def kernel(block: Array, filters: Array, shift: Array) -> Array:
        padded = at.reach.fetch(block)
        if at.kernels:
            return at.kernels.forward(padded, filters, shift if adds else None)
        return at.zeros(result.local_shape) + (shift if adds else 0)

    wanted = [at.image, at.weight]
    if bias is not None:
        ones = [Split.whole(1)] * len(sizes.windows)
        wanted.append(bias.replace(splits=(result.splits[1], *ones), partial=()))
    return Plan(with_steps(kernel, *at.reach.inward, LAUNCH), result, wanted, trusted=True)


@operator("transposed convolution")
def TRANSPOSED(
    g: DTensorSpec,
    weight: DTensorSpec,
    *,
    sizes: Sizes,
    border: str | None,
    like: DTensorSpec | None,
) -> Plan:
    """The gradient of the images, whose space is cut as ``like``'s if the mesh axes allow."""
    at = _Layout(sizes, border, like, output=g, weight=weight)

    def kernel(block: Array, filters: Array) -> Array:
        if at.kernels:
            return at.reach.add_back(at.kernels.to_input(block, filters))
        return at.reach.add_back(at.zeros(box_shape(at.reach.box)))

    with_steps(kernel, LAUNCH, *at.reach.outward)
    return Plan(kernel, at.summed(at.image), [at.output, at.weight], trusted=True)


@operator("convolution backward")
def _TO_WEIGHT(g: DTensorSpec, x: DTensorSpec, *, sizes: Sizes, border: str | None) -> Plan:
    at = _Layout(sizes, border, x, output=g, image=x)

    def kernel(block: Array, image: Array) -> Array:
        padded = at.reach.fetch(image)
        return (
            at.kernels.to_weight(block, padded) if at.kernels else at.zeros(at.weight.local_shape)
        )

    with_steps(kernel, *at.reach.inward, LAUNCH)
    return Plan(kernel, at.summed(at.weight), [at.output, at.image], trusted=True)


CONVOLUTION.differentiate(
    x=lambda g, weight, x_spec, sizes, border: apply(
        TRANSPOSED, g, weight, sizes=sizes, border=border, like=x_spec
    ),
    weight=lambda g, x, sizes, border: apply(_TO_WEIGHT, g, x, sizes=sizes, border=border),
    bias=lambda g: g,
)
TRANSPOSED.differentiate(
    g=lambda outer, weight, sizes, border: apply(
        CONVOLUTION, outer, weight, None, sizes=sizes, border=border
    ),
    weight=lambda outer, g, sizes, border: apply(_TO_WEIGHT, g, outer, sizes=sizes, border=border),
)
_TO_WEIGHT.differentiate(
    g=lambda outer, x, sizes, border: apply(
        CONVOLUTION, x, outer, None, sizes=sizes, border=border
    ),
    x=lambda outer, g, x_spec, sizes, border: apply(
        TRANSPOSED, g, outer, sizes=sizes, border=border, like=x_spec
    ),
)
CONVOLUTION.linear_in("x", "bias")
CONVOLUTION.linear_in("weight", "bias")
TRANSPOSED.linear_in("g")
TRANSPOSED.linear_in("weight")
_TO_WEIGHT.linear_in("g")
_TO_WEIGHT.linear_in("x")
