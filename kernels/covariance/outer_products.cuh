// Sums of outer products, a tile of vectors at a time.
#include "least_squares/segment.cuh"
#include "common/packed.cuh"

// For each t, adds the outer product of the first LENGTH entries of `factor[t] * vectors[t]` to M, a packed triangle of
// order ORDER. A lane holds one column of the vectors. Alone, it walks along that row of M, which vectorises. In a team
// it walks down that column of M, so that the lanes touch adjacent entries.
template <class Team, int LENGTH, int ORDER, int T, int WIDTH>
__device__ __forceinline__ void add_outer_products(Real* __restrict__ M, const Real (&vectors)[T][WIDTH],
                                                   const Real (&factor)[T], const Segment& segment) {
    for (int j = Team::lane(); j < LENGTH; j += Team::SIZE) {
        segment.prefetch(T / 8);
        Real held[T];
#pragma unroll
        for (int t = 0; t < T; ++t) held[t] = factor[t] * vectors[t][j] * factor[t];  // factor^2 may be out of range
        const int begin = Team::ALONE ? j : 0, end = Team::ALONE ? LENGTH : j + 1;
        IN_VECTORS
        for (int k = begin; k < end; ++k) {
            Real parts[2] = {};  // two independent chains of additions
#pragma unroll
            for (int t = 0; t < T; ++t) parts[t % 2] += held[t] * vectors[t][k];
            M[Team::ALONE ? row_start(ORDER, j) + k : row_start(ORDER, k) + j] += parts[0] + parts[1];
        }
    }
}
