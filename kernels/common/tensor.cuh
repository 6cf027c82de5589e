// Products of 4 x 8 blocks, on the float64 tensor cores where there are any.
#include "common/team.cuh"

// A warp arranged as the m8n8k4 instruction expects: each lane supplies the entry at (row, column) of both factors.
using BlockTeam = Team<4, 8, true>;

#if __CUDA_ARCH__ < 800
// Inlined, the shuffles of a model of 30 columns take half a minute to compile.
__device__ __noinline__ double2 add_by_shuffles(double2 sum, double a, double b) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const double left = __shfl_sync(WHOLE_WARP, a, i, 4);
        sum.x += left * __shfl_sync(WHOLE_WARP, b, 8 * BlockTeam::row() + i);
        sum.y += left * __shfl_sync(WHOLE_WARP, b, 8 * BlockTeam::row() + 4 + i);
    }
    return sum;
}
#endif

// With one entry of the 4 x 8 blocks A and B in each lane, adds A'B. The lane holds entries (column, 2 row) and
// (column, 2 row + 1) of the sum.
__device__ inline void add_block_product(double (&sum)[2], double a, double b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sum[0]), "+d"(sum[1])
        : "d"(a), "d"(b));
#else
    const double2 total = add_by_shuffles({sum[0], sum[1]}, a, b);
    sum[0] = total.x, sum[1] = total.y;
#endif
}
