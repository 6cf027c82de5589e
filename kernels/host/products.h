// Sums of products, by a lane that has a few rows in its cache.
#include "packed.cuh"

// Adds X'WX to the leading columns of the packed triangle G.
template <int T, int COLUMNS>
__forceinline__ void add_products(Real* __restrict__ G, const Real (&x)[T][COLUMNS], const Real (&weights)[T]) {
    for (int j = 0; j < COLUMNS; ++j) {
        Real weighed[T];
        for (int t = 0; t < T; ++t) weighed[t] = weights[t] * x[t][j];
        for (int k = j; k < COLUMNS; ++k) {
            Real sum = weighed[0] * x[0][k];
            for (int t = 1; t < T; ++t) sum += weighed[t] * x[t][k];
            G[row_start(Q, j) + k] += sum;
        }
    }
}
