// TSQR, solve and one step of refinement in one launch, for models whose rows are one segment. The R factor never
// leaves shared memory, and the second pass finds a small model's rows still in cache.
#include "least_squares/tsqr.cuh"
#include "least_squares/solve.cuh"
#include "least_squares/gradient.cuh"
#include "least_squares/correct.cuh"
#include "common/scratch.cuh"

static_assert(IN_SHARED, "where shared memory is short, the separate kernels serve");

template <int LEVEL>
__device__ void take_step(const Segment& segment, const Factor& factor, Model& model, SumsInTwo& sums) {
    if (LEVEL != PLAIN && !GradientTeam::anyone(model.status == REFINING)) return;
    sum_gradient<GradientTeam, GRADIENT_ROWS, LEVEL>(segment, factor, model.coef, model.estimate, sums, true);
    correct<GradientTeam, LEVEL>(sums.parts[0], factor, model);
}

template <bool BORROWS_FACTOR>
struct Workspace {
    Model model;
    SumsInTwo sums;

    __device__ decltype(auto) start(const Segment& segment, const Solution& solution, const Settings&, bool) {
        prefetch<GradientTeam, YType>(segment.y, segment.rows.y.row, segment.length);
        take_step<PLAIN>(segment, solution.factors[0], model, sums);
        return solution.factors[0];
    }
};

template <>
struct Workspace<false> {
    Model model;
    SumsInTwo sums;
    Triangle triangle;
    Factor factor;

    template <class Team = TsqrTeam>
    __device__ const Factor& start(const Segment& segment, const Solution& solution, const Settings& settings,
                                   bool stores) {
        static_assert(SHARED_DESIGN || Team::SIZE == GradientTeam::SIZE, "the same lanes take every step");
        tsqr_rows<Team, TSQR_ROWS>(segment, triangle);
        Solver<Team>{triangle, factor, model}.solve(settings, segment.model, false);
        if (stores) Team::copy(solution.factor(segment.model), factor);
        return factor;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) fit(const __grid_constant__ Rows rows,
                                                                  const Solution solution, const Settings settings) {
    const Job<GradientTeam> job(blockIdx.x, rows.count);
    const Segment segment = Segment::of(rows, job.index, 0, shared);
    auto& work = scratch<GradientTeam, Workspace<SHARED_DESIGN>>(shared);
    const Factor& factor = work.start(segment, solution, settings, job.stores);
    if (settings.refine) take_step<COARSE>(segment, factor, work.model, work.sums);
    if (job.stores) solution.store<GradientTeam>(segment.model, work.model);
}
