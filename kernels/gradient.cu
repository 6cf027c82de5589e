// The Sums of each segment, at the current coefficients.
#include "gradient.cuh"
#include "scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) gradient(const __grid_constant__ Rows rows,
                                                                  const Solution solution, Records<SumsInTwo> sums) {
    if (blockIdx.x == 0 && threadIdx.x == 0) solution.seen[REFINING] = 0;
    const Job<GradientTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    const Vector& coef = solution.coef[segment.model];
    auto&& result = output(sums[job.index]);
    sum_gradient<GradientTeam, GRADIENT_ROWS, LEVEL>(segment, solution.factor(segment.model), coef.at,
                                                     solution.estimates[segment.model], result, job.stores);
}
