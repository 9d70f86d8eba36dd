// One launch that updates many sets of dense blocks in place. cuda/multi_tensor.py adds the arithmetic, as a
// type `Step` with `T`, ARRAYS, a bit in WRITTEN for each array that changes, and a call operator.

constexpr int MANY_THREADS = 256, MANY_TURNS = 4, MANY_SETS = 64;

template <int ARRAYS> struct Sets {
    // Each set's first block of threads, ascending. Those of unused sets lie beyond the grid.
    long long first[MANY_SETS];
    long long size[MANY_SETS];
    unsigned long long address[ARRAYS][MANY_SETS];
};

template <class Step>
__global__ void __launch_bounds__(MANY_THREADS, 4) many(const Sets<Step::ARRAYS> sets, const Step step) {
    using T = typename Step::T;
    constexpr int ARRAYS = Step::ARRAYS, WIDTH = 16 / sizeof(T), CHUNK = MANY_THREADS * MANY_TURNS * WIDTH;
    struct alignas(16) Pack { T item[WIDTH]; };

    int set = 0;
#pragma unroll
    for (int by = MANY_SETS / 2; by; by /= 2)
        if (sets.first[set + by] <= blockIdx.x) set += by;
    const long long start = (blockIdx.x - sets.first[set]) * CHUNK, left = sets.size[set] - start;
    const int count = left < CHUNK ? int(left) : CHUNK;
    T* arrays[ARRAYS];
    bool aligned = true;
#pragma unroll
    for (int a = 0; a < ARRAYS; ++a) {
        arrays[a] = (T*)sets.address[a][set] + start;
        aligned &= sets.address[a][set] % sizeof(Pack) == 0;
    }

    const int packs = aligned ? count / WIDTH : 0;
    for (int i = threadIdx.x; i < packs; i += MANY_THREADS) {
        Pack held[ARRAYS];
#pragma unroll
        for (int a = 0; a < ARRAYS; ++a) held[a] = ((const Pack*)arrays[a])[i];
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) {
            T items[ARRAYS];
#pragma unroll
            for (int a = 0; a < ARRAYS; ++a) items[a] = held[a].item[j];
            step(items);
#pragma unroll
            for (int a = 0; a < ARRAYS; ++a) held[a].item[j] = items[a];
        }
#pragma unroll
        for (int a = 0; a < ARRAYS; ++a)
            if (Step::WRITTEN >> a & 1) ((Pack*)arrays[a])[i] = held[a];
    }
    for (int i = packs * WIDTH + threadIdx.x; i < count; i += MANY_THREADS) {
        T items[ARRAYS];
#pragma unroll
        for (int a = 0; a < ARRAYS; ++a) items[a] = arrays[a][i];
        step(items);
#pragma unroll
        for (int a = 0; a < ARRAYS; ++a)
            if (Step::WRITTEN >> a & 1) arrays[a][i] = items[a];
    }
}
