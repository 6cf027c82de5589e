// The gradient X'W(y - Xb) and the residual sum of squares of each segment of rows, at the current coefficients.
#include "least_squares/gradient.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) gradient(const __grid_constant__ Rows rows,
                                                                  const Solution solution, Records<SumsInTwo> sums) {
    if (blockIdx.x == 0 && threadIdx.x == 0) solution.seen[REFINING] = 0;
    const Job<GradientTeam> job(blockIdx.x, rows.count * rows.segments);
    // With enough models, a pack (one SIMD vector of jobs) takes the same segment of several, as they may share X.
    const bool by_segment = PACK > 1 && rows.count >= 4 * PACK;
    const Index item = by_segment ? job.index % rows.count : job.index / rows.segments;
    const Index part = by_segment ? job.index / rows.count : job.index % rows.segments;
    const Segment segment = Segment::of(rows, item, part, shared);
    const Vector& coef = solution.coef[segment.model];
    auto&& result = output(sums[item * rows.segments + part]);
    sum_gradient<GradientTeam, GRADIENT_ROWS, LEVEL>(segment, solution.factor(segment.model), coef.at,
                                                     solution.estimates[segment.model], result, job.stores);
}
