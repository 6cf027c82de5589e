// Stores [z | score | weight] for each row, in `rows.segment_rows` records for each segment. The records that follow
// a short segment's rows are left as they are, or set to zero.
#include "covariance/scores.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    row_scores(const __grid_constant__ Rows rows, const __grid_constant__ Fitted fitted, double* records, double* overflow) {
    const Job<SandwichTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    const Doubles out(records, job.index * rows.segment_rows * Q);
    auto& scores = scratch<SandwichTeam, ScoreTile<SandwichTeam>>(shared, overflow, blockIdx.x);
    scores.start(fitted, segment.model);
    for (int first = 0, end = segment.longest(); first < end; first += TILE_ROWS) {
        scores.take(segment, first, fitted.power);
        for (int t = 0; job.stores && t < TILE_ROWS && first + t < end; ++t)
            for (int j = SandwichTeam::lane(); j < Q; j += SandwichTeam::SIZE)
                out.put((long long)(first + t) * Q + j, j < P ? scores.z[t][j] : j == P ? scores.score[t] : scores.weight[t]);
    }
}
