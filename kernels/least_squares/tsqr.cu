// One triangle for each segment of rows.
#include "least_squares/tsqr.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) fold(const __grid_constant__ Rows rows,
                                                           Records<Triangle> triangles) {
    const Job<FoldTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    build<FoldTeam>(triangles[job.index], job.stores, shared,
                    [&](Triangle& triangle) { fold_rows<FoldTeam, FOLD_ROWS>(segment, triangle); });
}
