// What NVRTC gives every CUDA source, for g++. It includes nothing, so that kernels compile quickly.

struct dim3 { unsigned x, y, z; };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern void* emulator_shared;
// Waits for the block, and returns how many of its threads passed a true `vote`.
int emulator_barrier(int line, bool vote);
enum WarpOp { SHUFFLE, BALLOT, FENCE };
// Waits for the lanes in `mask`, and returns the value of lane `from`, or the ballot of all values.
unsigned long long emulator_warp(WarpOp kind, unsigned mask, unsigned long long value, int from);
}

#ifndef EMULATOR_RUNTIME

typedef decltype(sizeof 0) size_t;
constexpr int warpSize = 32;

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static  // Blocks run one after another.

#define VECTORS(name, T)                                                                      \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                        \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };             \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
#undef VECTORS

namespace emulator {

template <class T> unsigned long long bits(T value) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles words of 4 or 8 bytes");
    unsigned long long word = 0;
    __builtin_memcpy(&word, &value, sizeof(T));
    return word;
}

template <class T> T from_bits(unsigned long long word) {
    T value;
    __builtin_memcpy(&value, &word, sizeof(T));
    return value;
}

inline int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// Unary plus widens what CUDA's overloads would.
template <class T> auto shuffle(unsigned mask, T value, int from) {
    return from_bits<decltype(+value)>(emulator_warp(SHUFFLE, mask, bits(+value), from));
}

template <class T, class F> T update(T* at, F change) {
    T old, next;
    __atomic_load(at, &old, __ATOMIC_RELAXED);
    do next = change(old);
    while (!__atomic_compare_exchange(at, &old, &next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

template <class T> struct Same { typedef T Type; };

// A kernel's parameters as Python reads them: a size and a kind for each, and then a zero.
template <class T> constexpr int kind = __is_class(T) ? 'V' : 'i';
template <class T> constexpr int kind<T*> = 'p';
template <> constexpr int kind<float> = 'f';
template <> constexpr int kind<double> = 'f';

template <class... A> const int* parameters(void (*)(A...)) {
    static const int list[] = {int(sizeof(A) << 8 | kind<A>)..., 0};
    return list;
}

template <class T> T argument(void* at) {
    T value;
    __builtin_memcpy(&value, at, sizeof(T));
    return value;
}

template <int... I> struct Indices {};

template <class... A, int... I> void call(void (*kernel)(A...), void** args, Indices<I...>) {
    kernel(argument<A>(args[I])...);
}

template <class... A> void call(void (*kernel)(A...), void** args) {
    call(kernel, args, Indices<__integer_pack(sizeof...(A))...>());
}

}  // namespace emulator

#define __syncthreads() ((void)emulator_barrier(__LINE__, false))
#define __syncthreads_count(vote) emulator_barrier(__LINE__, vote)
#define __syncthreads_or(vote) (emulator_barrier(__LINE__, vote) != 0)
#define __syncthreads_and(vote) (emulator_barrier(__LINE__, !(vote)) == 0)
inline void __threadfence() {}
inline void __syncwarp(unsigned mask = ~0u) { emulator_warp(FENCE, mask, 0, 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator_warp(BALLOT, mask, vote, 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T> auto __shfl_sync(unsigned mask, T value, int from, int width = 32) {
    return emulator::shuffle(mask, value, (emulator::lane() & -width) + (from & (width - 1)));
}
template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32) {
    int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width + by < width ? lane + by : lane);
}
template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
    int lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width >= by ? lane - by : lane);
}
template <class T> auto __shfl_xor_sync(unsigned mask, T value, int by, int width = 32) {
    int lane = emulator::lane();
    return emulator::shuffle(mask, value, (lane ^ by) / width <= lane / width ? lane ^ by : lane);
}

#define ATOMIC(name, result)                                                   \
    template <class T> T name(T* at, typename emulator::Same<T>::Type value) { \
        return emulator::update(at, [=](T old) { return result; });            \
    }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicSub, old - value) ATOMIC(atomicExch, value)
ATOMIC(atomicMin, value < old ? value : old) ATOMIC(atomicMax, value > old ? value : old)
ATOMIC(atomicAnd, old & value) ATOMIC(atomicOr, old | value) ATOMIC(atomicXor, old ^ value)
#undef ATOMIC
template <class T>
T atomicCAS(T* at, typename emulator::Same<T>::Type expected, typename emulator::Same<T>::Type value) {
    return emulator::update(at, [=](T old) { return old == expected ? value : old; });
}

// C's name for a function of doubles is also CUDA's name for the one of floats.
#define MATH(name, parameters, ...)                                                      \
    inline double name parameters(double) { return __builtin_##name(__VA_ARGS__); }     \
    inline float name parameters(float) { return __builtin_##name##f(__VA_ARGS__); }    \
    inline float name##f parameters(float) { return __builtin_##name##f(__VA_ARGS__); }
#define ONE(T) (T a)
#define TWO(T) (T a, T b)
#define THREE(T) (T a, T b, T c)
#define UNARY(name) MATH(name, ONE, a)
#define BINARY(name) MATH(name, TWO, a, b)
UNARY(sqrt) UNARY(cbrt) UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(lgamma)
BINARY(pow) BINARY(fmod) BINARY(fmax) BINARY(fmin) BINARY(copysign) BINARY(atan2) BINARY(hypot)
MATH(fma, THREE, a, b, c)
#undef MATH
#undef ONE
#undef TWO
#undef THREE
#undef UNARY
#undef BINARY
inline double rsqrt(double a) { return 1 / sqrt(a); }
inline float rsqrt(float a) { return 1 / sqrt(a); }
inline float rsqrtf(float a) { return rsqrt(a); }
template <class T> bool isnan(T a) { return __builtin_isnan(a); }
template <class T> bool isinf(T a) { return __builtin_isinf(a); }
template <class T> bool isfinite(T a) { return __builtin_isfinite(a); }
template <class T> bool signbit(T a) { return __builtin_signbit(a); }
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? +b : +a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? +b : +a; }

inline float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
inline int __float_as_int(float a) { return __builtin_bit_cast(int, a); }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }
inline long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
template <class T> T __ldg(const T* at) { return *at; }

#endif
