// Square-root-free Cholesky factorisation U'DU of a symmetric matrix with BANDWIDTH diagonals above the main one. U has
// a unit diagonal.
#include "config.h"

constexpr int WIDTH = BANDWIDTH + 1, TILE = 128;

// Each column depends on the one before it, so one lane does the arithmetic, in registers, on tiles that its whole warp
// loads into shared memory. `band` is (WIDTH, k). Row j of `factor` gets 1 / D[j], or NaN if D[j] is not positive, and
// then U[j, j + 1 ...].
extern "C" __global__ void __launch_bounds__(THREADS) band_factor(const double* band, long long k, double* factor) {
    __shared__ double tile[TILE][WIDTH];
    if (threadIdx.x >= 32) return;
    double pending[WIDTH][WIDTH] = {};  // what earlier columns subtract from entry (j + a, j + b)
    for (long long start = 0; start < k; start += TILE) {
        const int length = int(min(k - start, (long long)TILE));
#pragma unroll
        for (int part = 0; part < TILE / 32; ++part) {
            const int j = part * 32 + threadIdx.x;
#pragma unroll
            for (int b = 0; b < WIDTH; ++b) tile[j][b] = j < length ? __ldg(band + b * k + start + j) : 0;
        }
        __syncwarp();
        if (threadIdx.x == 0) {
#pragma unroll 2
            for (int j = 0; j < length; ++j) {
                double row[WIDTH];
#pragma unroll
                for (int b = 0; b < WIDTH; ++b) row[b] = tile[j][b] - pending[0][b];
                const double inverse = row[0] > 0 ? __drcp_rn(row[0]) : not_a_number();
                tile[j][0] = inverse;
#pragma unroll
                for (int a = 1; a < WIDTH; ++a) {
                    const double multiplier = tile[j][a] = row[a] * inverse;
#pragma unroll
                    for (int b = 0; b < WIDTH; ++b)
                        if (b >= a) pending[a - 1][b - 1] = fma(multiplier, row[b], pending[a][b]);
                }
            }
        }
        __syncwarp();
        for (int i = threadIdx.x; i < length * WIDTH; i += 32) factor[start * WIDTH + i] = tile[i / WIDTH][i % WIDTH];
        __syncwarp();
    }
}
