// Accumulates X'WX, the score and the phase's totals over each segment of a model's rows, at the trial point.
#include "glm/accumulate.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(const __grid_constant__ Rows rows, const Solution solution,
               Records<Accumulator> accumulators, double* overflow) {
    const Job<IrlsTeam> job(blockIdx.x, rows.count * rows.segments);
    // With enough models, a pack (one SIMD vector of jobs) takes the same segment of several, as they may share X.
    const bool by_segment = PACK > 1 && rows.count >= PACK;
    const Index item = by_segment ? job.index % rows.count : job.index / rows.segments;
    const Index part = by_segment ? job.index / rows.count : job.index % rows.segments;
    const Segment segment = Segment::of(rows, item, part, shared);
    auto&& result = output(accumulators[item * rows.segments + part]);
    RowPass<PHASE>{{iterate_of(solution, segment.model), solution.factor(segment.model)}}.sum<IrlsTeam>(
        segment, result, scratch<IrlsTeam, RowTile>(shared, overflow, blockIdx.x), job.stores);
}
