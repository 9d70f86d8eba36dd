// How a thread finds its points in a loop nest. grid_mapping.py fills the table, and explains it.

// Divides a number below 2**63 by `extent`, with a product and a shift.
struct Digit {
    unsigned long long extent, magic, shift;

    // Returns the remainder, and leaves the quotient.
    __device__ long long take(unsigned long long& number) const {
        const unsigned long long quotient = __umul64hi(2 * number, magic) >> shift;
        const unsigned long long remainder = number - quotient * extent;
        number = quotient;
        return remainder;
    }
};

__device__ inline unsigned long long thread_number() {
    return 1ull * blockIdx.x * blockDim.x + threadIdx.x;
}

template <int DIGITS, int WALKS, int UNROLL>
struct Spread {
    long long threads, depth, length, lanes, turns, team;
    long long steps[WALKS];
    struct {
        Digit digit;
        long long along, strides[WALKS];
    } digits[DIGITS];

    // Finds each walk's byte offset at this thread's first point, and returns the length of the
    // march from there on, which is 0 for a thread beyond the last.
    __device__ long long locate(long long (&at)[WALKS]) const {
        unsigned long long number = thread_number();
        long long left = number < threads ? length : 0;
#pragma unroll
        for (int w = 0; w < WALKS; w++) at[w] = 0;
#pragma unroll
        for (int d = 0; d < DIGITS; d++) {
            if (d == depth) break;
            const long long index = d + 1 < depth ? digits[d].digit.take(number) : number;
            left -= index * digits[d].along;
#pragma unroll
            for (int w = 0; w < WALKS; w++) at[w] += index * digits[d].strides[w];
        }
        return left;
    }

    // Point `u` of this turn exists if `u * lanes` is less than this.
    __device__ int reach(long long left) const { return left < UNROLL * lanes ? left : UNROLL * lanes; }
};
