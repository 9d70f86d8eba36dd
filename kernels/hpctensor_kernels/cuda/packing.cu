// Copies between strided views: a halo into its message, or a message into its place.

#include "grid_mapping.cuh"

// Walk 0 is the target's, and walk 1 the source's.
template <class Word, int DIGITS, int UNROLL>
__global__ void copy_words(const Spread<DIGITS, 2, UNROLL> s, char* target, const char* source) {
    long long at[2];
    const long long left = s.locate(at);
    if (left <= 0) return;
    const int reach = s.reach(left);
    Word words[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
        if (u * int(s.lanes) < reach) words[u] = *(const Word*)(source + at[1] + u * s.steps[1]);
#pragma unroll
    for (int u = 0; u < UNROLL; u++)
        if (u * int(s.lanes) < reach) *(Word*)(target + at[0] + u * s.steps[0]) = words[u];
}
