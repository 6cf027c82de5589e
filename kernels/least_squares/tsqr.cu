// The leaves of TSQR: the R factor of [X | y | 1] for each segment of rows. merge.cu combines them.
#include "least_squares/tsqr.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) tsqr(const __grid_constant__ Rows rows,
                                                           Records<Triangle> triangles) {
    const Job<TsqrTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    build<TsqrTeam>(triangles[job.index], job.stores, shared,
                    [&](Triangle& triangle) { tsqr_rows<TsqrTeam, TSQR_ROWS>(segment, triangle); });
}
