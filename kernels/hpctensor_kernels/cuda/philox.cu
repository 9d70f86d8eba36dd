// Philox4x32-10, with the CPU's stream. A thread makes one output of 128 bits, and stores the
// values of it that lie in its run.

#include "grid_mapping.cuh"

__device__ inline uint4 philox(unsigned long long counter, unsigned long long stream, unsigned long long key) {
    uint4 x = make_uint4(counter, counter >> 32, stream, stream >> 32);
    unsigned low = key, high = key >> 32;
#pragma unroll
    for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
        const unsigned long long p = 0xD2511F53ull * x.x, q = 0xCD9E8D57ull * x.z;
        x = make_uint4(unsigned(q >> 32) ^ x.y ^ low, q, unsigned(p >> 32) ^ x.w ^ high, p);
    }
    return x;
}

template <class T>
struct alignas(16) Values {
    static constexpr int N = 16 / sizeof(T);
    T at[N];
};

struct Word {
    using T = unsigned long long;
    static __device__ Values<T> of(uint4 x) { return {{x.x | T(x.y) << 32, x.z | T(x.w) << 32}}; }
};

template <int LAST_BIT>
struct Uniform {
    using T = double;
    static __device__ Values<T> of(uint4 x) {
        const auto words = Word::of(x);
        return {{(words.at[0] >> 11 | LAST_BIT) * 0x1p-53, (words.at[1] >> 11 | LAST_BIT) * 0x1p-53}};
    }
};

struct Single {
    using T = float;
    static __device__ Values<T> of(uint4 x) {
        return {{(x.x >> 8) * 0x1p-24f, (x.y >> 8) * 0x1p-24f, (x.z >> 8) * 0x1p-24f, (x.w >> 8) * 0x1p-24f}};
    }
};

// `outputs` is the most that one run can touch.
template <class Form>
__global__ void draw(typename Form::T* out, const long long* starts, long long runs, long long length,
                     const Digit outputs, unsigned long long key, unsigned long long stream) {
    using Made = Values<typename Form::T>;
    unsigned long long run = thread_number();
    const long long output = outputs.take(run);
    if (run >= runs) return;
    const unsigned long long start = starts[run];
    const Made made = Form::of(philox(start / Made::N + output, stream, key));
    const long long column = output * Made::N - (long long)(start % Made::N);
    const long long first = (long long)run * length + column;
    if (column >= 0 && column + Made::N <= length && first % Made::N == 0) {
        *(Made*)(out + first) = made;
        return;
    }
#pragma unroll
    for (int k = 0; k < Made::N; k++)
        if (column + k >= 0 && column + k < length) out[first + k] = made.at[k];
}
