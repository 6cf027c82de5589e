// Accumulates X'WX, the score and the phase's totals over each segment of a model's rows, at the trial point.
#include "glm/accumulate.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    accumulate(const __grid_constant__ Rows rows, const Solution solution,
               Records<Accumulator> accumulators, double* overflow) {
    const Job<IrlsTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    auto&& result = output(accumulators[job.index]);
    RowPass<PHASE>{{iterate_of(solution, segment.model), solution.factor(segment.model)}}.sum<IrlsTeam>(
        segment, result, scratch<IrlsTeam, RowTile>(shared, overflow, blockIdx.x), job.stores);
}
