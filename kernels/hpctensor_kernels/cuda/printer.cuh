// What generated kernels are written in.

#include "grid_mapping.cuh"

template <class T>
struct alignas(2 * sizeof(T)) Complex {
    T re, im;

    __device__ Complex operator-() const { return {-re, -im}; }
    __device__ Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
    __device__ Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
    __device__ bool operator==(Complex z) const { return re == z.re && im == z.im; }
    __device__ bool operator!=(Complex z) const { return re != z.re || im != z.im; }
};

template <class To, class From>
__device__ To bitcast(From value) {
    union { From from; To to; } both = {value};
    return both.to;
}

// As in NumPy, a count that is negative or too large shifts every bit out.
template <class T>
__device__ T shift_left(T value, T count) {
    return (unsigned long long)count < 8 * sizeof(T) ? T((unsigned long long)value << count) : T(0);
}

template <class T>
__device__ T shift_right(T value, T count) {
    return (unsigned long long)count < 8 * sizeof(T) ? T(value >> count) : T(value < T(1) && value ? -1 : 0);
}

template <class T>
__device__ int count_ones(T value) {
    const unsigned long long bits = (unsigned long long)value & (~0ull >> (64 - 8 * sizeof(T)));
    return __popc(unsigned(bits)) + __popc(unsigned(bits >> 32));
}

// Euclid's algorithm, for unsigned integers.
template <class T>
__device__ T common_divisor(T a, T b) {
    while (b) {
        const T rest = a % b;
        a = b, b = rest;
    }
    return a;
}

template <class T>
__device__ T from_lane(T value, int above) {
    return T(__shfl_down_sync(~0u, value, above));
}

template <class T>
__device__ Complex<T> from_lane(Complex<T> z, int above) {
    return {from_lane(z.re, above), from_lane(z.im, above)};
}

// Gives the first of each `team` threads the total of their values, taken in a fixed order.
// The team is a power of two, and all threads of the block come here.
template <class T, class Combine>
__device__ T team_total(T value, int team, Combine combine) {
    for (int above = (team < 32 ? team : 32) / 2; above; above /= 2) value = combine(value, from_lane(value, above));
    if (team > 32) {
        __shared__ T warps[32];  // Each lambda has a type, and so an array, of its own.
        const int warp = threadIdx.x / 32;
        if (threadIdx.x % 32 == 0) warps[warp] = value;
        __syncthreads();
        if ((threadIdx.x & (team - 1)) == 0)
            for (int k = 1; k < team / 32; k++) value = combine(value, warps[warp + k]);
    }
    return value;
}
