// Products of 4 x 8 blocks, on the float64 tensor cores where there are any.
#include "team.cuh"

// The lanes of a warp as such a product wants them: both factors are then values that the lane has loaded.
using BlockTeam = Team<4, 8, true>;

// With one entry of the 4 x 8 blocks A and B in each lane, adds A'B. The lane holds entries (column, 2 row) and
// (column, 2 row + 1) of the sum.
__device__ inline void add_block_product(double (&sum)[2], double a, double b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sum[0]), "+d"(sum[1])
        : "d"(a), "d"(b));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const double left = __shfl_sync(WHOLE_WARP, a, i, 4);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            sum[half] += left * __shfl_sync(WHOLE_WARP, b, (2 * BlockTeam::row() + half) * 4 + i);
    }
#endif
}
