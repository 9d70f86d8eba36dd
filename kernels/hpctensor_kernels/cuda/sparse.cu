// The product of some compressed sparse rows with dense rows. A thread makes one element, and adds
// its terms in the order of the entries, as the CPU does.

#include "printer.cuh"

// Integers multiply and add as unsigned words, which wrap.
template <class T>
__device__ T add_product(T total, T a, T b) {
    if constexpr (T(0.5) == T(0))
        return T((unsigned long long)total + (unsigned long long)a * (unsigned long long)b);
    else
        return total + a * b;
}

template <class T>
__device__ Complex<T> add_product(Complex<T> total, Complex<T> a, Complex<T> b) {
    return total + Complex<T>{a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Columns from `owned` on are rows of `ghosts`. If `placed`, entry k's value is at places[k].
template <class T, class Index>
__global__ void sparse_product(
    const Index* rows, const Index* indptr, const Index* indices, const Index* places,
    const T* data, const T* x, const T* ghosts, T* out,
    long long count, long long owned, long long width, long long placed
) {
    const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= count * width) return;
    const long long row = rows[thread / width], c = thread % width;
    T total = {};
    for (long long k = indptr[row]; k < indptr[row + 1]; k++) {
        const long long column = indices[k];
        const T factor = column < owned ? x[column * width + c] : ghosts[(column - owned) * width + c];
        total = add_product(total, data[placed ? places[k] : k], factor);
    }
    out[row * width + c] = total;
}
