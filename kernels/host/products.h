// Sums of products, by a lane that has a few rows in its cache.
#include "packed.cuh"
#include "segment.cuh"

// Adds X'WX to the leading columns of the packed triangle G, while the next rows of `segment` are sent for.
template <int T, int COLUMNS>
__forceinline__ void add_products(Real* __restrict__ G, const Real (&x)[T][COLUMNS], const Real (&weights)[T],
                                  const Segment& segment) {
    for (int j = 0; j < COLUMNS; ++j) {
        segment.prefetch(T / 8);
        Real weighed[T];
#pragma unroll
        for (int t = 0; t < T; ++t) weighed[t] = weights[t] * x[t][j];
        for (int k = j; k < COLUMNS; ++k) {
            Real parts[2] = {};  // which need not wait for one another
#pragma unroll
            for (int t = 0; t < T; ++t) parts[t % 2] += weighed[t] * x[t][k];
            G[row_start(Q, j) + k] += parts[0] + parts[1];
        }
    }
}
