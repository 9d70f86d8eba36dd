from tests.support.cases import case, floats, ints

A, LINE = floats(7, 4), ints(9)
W, S = "xp.lib.stride_tricks.sliding_window_view", "xp.lib.stride_tricks.as_strided"
CASES = [
    case(f"{W}(a, 1), {W}(a, 3), {W}(a, 9), {W}(a[::-1], 4)[::2], {W}(a, 0), {W}(a, (2, 3), (0, 0)), {W}(a[0], ())", LINE),
    case(f"{W}(a, (3, 2)), {W}(a, 5, 0).mean(-1), {W}(a.T, 2, -1) @ [1, 2], {W}(a, 2, 1).strides, {W}(a[:0], 2, 1)", A),
    case(f"np.lib.stride_tricks.sliding_window_view(a, (2, 2)).reshape(-1, 4), {W}({W}(a, 3, 0), 2, 0), {W}(a, 3, 0).reshape(5, 2, 2, 3)", A),
    case(f"(w := {W}(a, 3, 0)).flags.writeable, (v := w[1:]).shape, put(a, 3, 9), v + 0, put(a.reshape(-1), 9, 7), w + 0", A),
    case(f"put(a, np.s_[2:], {W}(a, 3)[:, 0]), put(a, np.s_[:3], {W}(a, 3)[2])", LINE),
    case(f"{S}(a, (4, 3), (16, 8)), {S}(a, (2, 3), (0, 24)), {S}(a), {S}(a, (2, 4)), {S}(a, (0, 2), (8, 8)), {S}(a[::-1], (3, 2), (-8, -16)), {S}(a, ())", LINE),
    case(f"{S}(a, (3, 2, 3, 2), (64, 16, 32, 8)), {S}(a, (4,), (40,)), {S}(a.T, (2, 5), (32, 24)), {S}(a[1:, 1:], (2, 2, 2), (8, 32, 32))", A),
    case(f"put({W}(a, 3), 0, 1)", LINE, raises=ValueError),
    case(f"{W}(a, 10)", LINE, raises=ValueError),
    case(f"{W}(a, -1)", LINE, raises=ValueError),
    case(f"{W}(a, 2)", A, raises=ValueError),
    case(f"{W}(a, 2, 2)", A, raises=IndexError),
]  # fmt: skip
