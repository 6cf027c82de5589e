// TSQR, solve and one step of refinement in one launch, for models whose rows are one segment. The R factor never
// leaves shared memory, and the second pass finds a small model's rows still in cache.
#include "least_squares/tsqr.cuh"
#include "least_squares/solve.cuh"
#include "least_squares/gradient.cuh"
#include "least_squares/correct.cuh"
#include "common/scratch.cuh"

static_assert(IN_SHARED, "where shared memory is short, the separate kernels serve");

static_assert(TsqrTeam::SIZE == GradientTeam::SIZE, "the same lanes take every step");

struct Workspace {
    Model model;
    SumsInTwo sums;
    Triangle triangle;
    Factor factor;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) fit(const __grid_constant__ Rows rows,
                                                                  const Solution solution, const Settings settings) {
    const Job<GradientTeam> job(blockIdx.x, rows.count);
    const Segment segment = Segment::of(rows, job.index, 0, shared);
    auto& [model, sums, triangle, factor] = scratch<GradientTeam, Workspace>(shared);
    tsqr_rows<TsqrTeam, TSQR_ROWS>(segment, triangle);
    solution.reserve(segment.model);
    Solver<TsqrTeam>{triangle, factor, model}.solve(settings, segment.model, false);
    if (job.stores) TsqrTeam::copy(solution.factor(segment.model), factor);
    if (settings.refine && GradientTeam::anyone(model.status == REFINING)) {
        sum_gradient<GradientTeam, GRADIENT_ROWS, COARSE>(segment, factor, model.coef, model.estimate, sums, true);
        correct<GradientTeam, COARSE>(sums.parts[0], factor, model);
    }
    if (job.stores) solution.store<GradientTeam>(segment.model, model);
}
