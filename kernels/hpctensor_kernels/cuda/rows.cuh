// A team of threads works on one row: part of a warp for a short row, a block for a long one.
// It holds a tile of the row in registers, so a row that is one tile is read from memory once.

// cuda/rows.py fills this in. `steps` has each operand's strides, in bytes, along the three loops.
struct Layout {
    long long rows, middle, inner, length;
    long long steps[5][3];
    long long team;
};

constexpr int WARP = 32, MOST_THREADS = 512;

template <class E, int N> struct alignas(N * sizeof(E)) Pack { E item[N]; };

template <class T> __device__ __forceinline__ T infinity() { return T(__int_as_float(0x7f800000)); }

// `T` is the type of the first operand. A thread reads WIDTH neighbouring columns at once, so rows
// must be whole packs, and aligned. Every thread of a block must make the same calls to `sum` and
// `largest`, so a team beyond the last row carries on with a row of no columns.
template <class T, int WIDTH> struct Team {
    // A thread's part of a tile is 64 bytes, which it asks for all at once.
    static constexpr int PACKS = 64 / sizeof(T) / WIDTH;

    const Layout& layout;
    const int size, lane;
    const long long row, length;

    __device__ __forceinline__ Team(const Layout& layout)
        : layout(layout), size(layout.team), lane(threadIdx.x & (size - 1)),
          row((blockIdx.x * (long long)blockDim.x + threadIdx.x) >> (__ffs(size) - 1)),
          length(row < layout.rows ? layout.length : 0) {}

    // Whether this is the one thread that writes the values of its row.
    __device__ __forceinline__ bool leads() const { return length && !lane; }

    // Where this team's row starts in the operand at a position, or null if either is absent.
    template <class E> __device__ __forceinline__ const E* find(const E* block, int position) const {
        if (!block || !length) return nullptr;
        const long long* step = layout.steps[position];
        long long offset = row * step[2];
        if (layout.inner != layout.rows) {
            long long plane = row / layout.inner, outer = plane / layout.middle;
            offset = outer * step[0] + (plane - outer * layout.middle) * step[1] +
                     (row - plane * layout.inner) * step[2];
        }
        return (const E*)((const char*)block + offset);
    }

    // The row's value in an operand that has one for each row.
    template <class E> __device__ __forceinline__ E value(const E* block, int position, E absent = 0) const {
        const E* found = find(block, position);
        return found ? *found : absent;
    }

    __device__ __forceinline__ int span() const { return size * PACKS * WIDTH; }
    // Where this thread's pack `k` starts in a tile, and whether that is still in the row.
    __device__ __forceinline__ int column(int k) const { return (k * size + lane) * WIDTH; }
    __device__ __forceinline__ bool has(long long tile, int k) const {
        return column(k) < (length - tile < span() ? int(length - tile) : span());
    }

    // Call `f(column, items...)` for this thread's columns of a tile, which the operands hold.
    template <class F, class... Operands>
    __device__ __forceinline__ void within(long long tile, F f, Operands&... operands) const {
#pragma unroll
        for (int k = 0; k < PACKS; ++k)
            if (has(tile, k)) visit(tile + column(k), f, operands.pack(tile, k)...);
    }

    // The same for the whole row.
    template <class F, class... Operands>
    __device__ __forceinline__ void each(F f, Operands&... operands) const {
        for (long long tile = 0; tile < length; tile += span()) {
            (operands.hold(tile), ...);
            within(tile, f, operands...);
        }
    }

    // Write `f(column, items...)` to this team's row of a dense block.
    template <class F, class... Operands>
    __device__ __forceinline__ void write(T* block, F f, Operands&... operands) const {
        for (long long tile = 0; tile < length; tile += span()) {
            (operands.hold(tile), ...);
#pragma unroll
            for (int k = 0; k < PACKS; ++k)
                if (has(tile, k))
                    *(Pack<T, WIDTH>*)(block + row * length + tile + column(k)) =
                        mapped(tile + column(k), f, operands.pack(tile, k)...);
        }
    }

    // These give every thread of the team the same bits. The second passes over a NaN.
    __device__ __forceinline__ double sum(double value) const {
        return fold(value, [](double a, double b) { return a + b; });
    }
    __device__ __forceinline__ T largest(T value) const {
        return fold(value, [](T a, T b) { return fmax(a, b); });
    }

  private:
    template <class F, class... Packs>
    __device__ __forceinline__ void visit(long long first, F f, Packs... packs) const {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) f(first + j, packs.item[j]...);
    }

    template <class F, class... Packs>
    __device__ __forceinline__ Pack<T, WIDTH> mapped(long long first, F f, Packs... packs) const {
        Pack<T, WIDTH> made;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) made.item[j] = f(first + j, packs.item[j]...);
        return made;
    }

    template <class V, class F> __device__ __forceinline__ V fold(V value, F combine) const {
        for (int by = min(size, WARP) / 2; by; by /= 2)
            value = combine(value, __shfl_xor_sync(~0u, value, by));
        if (size <= WARP) return value;
        // The team is the whole block. Each warp folds the values of all warps.
        __shared__ V of_warp[MOST_THREADS / WARP];
        int warps = size / WARP;
        if (lane % WARP == 0) of_warp[lane / WARP] = value;
        __syncthreads();
        value = of_warp[lane & (warps - 1)];
        __syncthreads();  // The next fold writes here again.
        for (int by = warps / 2; by; by /= 2) value = combine(value, __shfl_xor_sync(~0u, value, by));
        return value;
    }
};

// An operand that is read at each use: a weight or a mask, which many rows share in the cache.
// If its block is null, every item is `absent`.
template <class T, int WIDTH, class E> struct Read {
    const Team<T, WIDTH>& team;
    const E* const start;
    const E absent;

    __device__ __forceinline__ Read(const Team<T, WIDTH>& team, const E* block, int position, E absent)
        : team(team), start(team.find(block, position)), absent(absent) {}
    __device__ __forceinline__ void hold(long long) {}
    __device__ __forceinline__ Pack<E, WIDTH> pack(long long tile, int k) const {
        Pack<E, WIDTH> found;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) found.item[j] = absent;
        if (start) found = *(const Pack<E, WIDTH>*)(start + tile + team.column(k));
        return found;
    }
};

// An operand whose current tile stays in registers. It starts with the first.
template <class T, int WIDTH> struct Held {
    const Team<T, WIDTH>& team;
    const T* const start;
    Pack<T, WIDTH> packs[Team<T, WIDTH>::PACKS];

    __device__ __forceinline__ Held(const Team<T, WIDTH>& team, const T* block, int position)
        : team(team), start(team.find(block, position)) {
        read(0);
    }
    __device__ __forceinline__ void hold(long long tile) {
        if (team.length > team.span()) read(tile);
    }
    __device__ __forceinline__ Pack<T, WIDTH> pack(long long, int k) const { return packs[k]; }

  private:
    __device__ __forceinline__ void read(long long tile) {
#pragma unroll
        for (int k = 0; k < Team<T, WIDTH>::PACKS; ++k)
            if (team.has(tile, k)) packs[k] = *(const Pack<T, WIDTH>*)(start + tile + team.column(k));
    }
};

#define ROW_KERNEL template <class T, int WIDTH> __global__ void __launch_bounds__(MOST_THREADS)
