"""The size that a classic NetCDF file must have. The library reads a truncated one as zeros."""

import math
from pathlib import Path

#: The item size of each type, by its number in the header.
_SIZES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)


def require_whole(path: Path) -> None:
    """Raise if a file that the library has accepted ends before its last value."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        version = file.read(4)[3]

        def number(width: int = 8 if version == 5 else 4) -> int:
            if len(data := file.read(width)) < width:
                raise ValueError("its header is truncated")
            return int.from_bytes(data, "big")

        def skip(nbytes: int) -> None:
            file.seek(nbytes + -nbytes % 4, 1)

        def items() -> range:
            number(4)  # The list's tag.
            return range(number())

        def skip_attributes() -> None:
            for _ in items():
                skip(number())
                skip(_SIZES[number(4)] * number())

        records, extents = number(), []
        fixed, repeated = list[tuple[int, int]](), list[tuple[int, int]]()
        for _ in items():
            skip(number())
            extents.append(number())  # The record dimension has 0.
        skip_attributes()
        for _ in items():
            skip(number())
            shape = [extents[number()] for _ in range(number())]
            skip_attributes()
            nbytes = _SIZES[number(4)] * math.prod(filter(None, shape))
            number()  # That size again, rounded, and wrong from 4 GiB on.
            (repeated if 0 in shape else fixed).append((number(4 if version == 1 else 8), nbytes))
    # A record holds one step of each such variable, padded unless it is the only one.
    stride = sum(n + -n % 4 * (len(repeated) > 1) for _, n in repeated)
    fixed += [(start + (records - 1) * stride, n) for start, n in repeated if records]
    if size < (end := max(map(sum, fixed), default=0)):
        raise ValueError(f"it is truncated: it needs {end} bytes, but has {size}")
