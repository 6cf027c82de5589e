// Solves U'DU x = b in place, with the factor of band_factor.cu, for `count` right-hand sides. x is (k, count).
#include "config.h"

constexpr int WIDTH = BANDWIDTH + 1, TILE = 32;

// Forward or back substitution, with one right-hand side for each lane. Each step depends on the last, so a tile of
// rows is loaded at once: the factor's by the whole warp, into shared memory, and x's by each lane, into registers.
template <bool FORWARD>
__device__ void substitute(const double* factor, long long k, long long count, double* x, bool active, double* rows) {
    const int lane = threadIdx.x % 32;
    const long long tiles = (k + TILE - 1) / TILE;
    // Forward: the sums to subtract from rows j, j + 1, ...; backward: x[j + 1], x[j + 2], ...
    double recent[WIDTH] = {};
    for (long long turn = 0; turn < tiles; ++turn) {
        const long long start = (FORWARD ? turn : tiles - 1 - turn) * TILE;
        const int length = int(min(k - start, (long long)TILE));
        double mine[TILE];
#pragma unroll
        for (int j = 0; j < TILE; ++j) mine[j] = active && j < length ? x[(start + j) * count] : 0;
        __syncwarp();
#pragma unroll
        for (int part = 0; part < WIDTH; ++part) {
            const int i = part * 32 + lane;
            rows[i] = i < length * WIDTH ? __ldg(factor + start * WIDTH + i) : 0;
        }
        __syncwarp();
#pragma unroll
        for (int step = 0; step < TILE; ++step) {
            const int j = FORWARD ? step : TILE - 1 - step;
            const double* row = rows + j * WIDTH;
            double value = mine[j];
            if constexpr (FORWARD) {
                value -= recent[0];
#pragma unroll
                for (int b = 1; b < WIDTH; ++b) recent[b - 1] = fma(row[b], value, recent[b]);
                value *= row[0];
            } else {
#pragma unroll
                for (int b = BANDWIDTH; b > 0; --b) value -= row[b] * recent[b - 1], recent[b] = recent[b - 1];
                recent[0] = value;
            }
            if (active && j < length) x[(start + j) * count] = value;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) band_substitute(const double* factor, long long k,
                                                                      long long count, double* x) {
    __shared__ double rows[THREADS / 32][TILE * WIDTH];
    const long long mine = blockIdx.x * (long long)THREADS + threadIdx.x;
    if (mine - threadIdx.x % 32 >= count) return;
    substitute<true>(factor, k, count, x + mine, mine < count, rows[threadIdx.x / 32]);
    substitute<false>(factor, k, count, x + mine, mine < count, rows[threadIdx.x / 32]);
}
