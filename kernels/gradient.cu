// The Sums of each segment, at the current coefficients.
#include "gradient.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) gradient(const __grid_constant__ Rows rows,
                                                                  const Solution solution, Sums* sums) {
    if (blockIdx.x == 0 && threadIdx.x == 0) solution.seen[REFINING] = 0;
    const Job<GradientTeam> job(rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments);
    sum_gradient<GradientTeam, GRADIENT_ROWS, LEVEL>(
        segment, solution.factor(segment.model), solution.coef + segment.model * P, solution.estimates[segment.model],
        sums + 2 * job.index, job.stores);
}
