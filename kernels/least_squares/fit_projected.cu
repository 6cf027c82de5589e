// Fits responses that share a design from their Projections and the design's Factor, in O(P^2) operations each.
//
// The semi-normal equations give the first coefficients, and the gradient X'Wy - X'WX b, in two doubles, corrects them.
// A model that this leaves inaccurate is REFINING. One with gaps, or out of range, needs a Factor of its own: RETRY.
#include "least_squares/projection.cuh"
#include "least_squares/cross_gradient.cuh"
#include "least_squares/correct.cuh"
#include "common/scratch.cuh"

struct Workspace {
    ProjectionInTwo own, spare;
    Model model;
    Sums sums;
};

// b += R^-1 R^-T g, in one double. The whole team calls.
__device__ void add_step(const Factor& factor, const Real* gradient, Model& model) {
    solve_transposed<SolveTeam>(factor, gradient, model.spare);
    for (int i = SolveTeam::lane(); i < P; i += SolveTeam::SIZE) model.coef[i] += inverse_times(factor, i, model.spare);
    SolveTeam::sync();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fit_projected(Records<const ProjectionInTwo> projections, long long segments, const double* __restrict__ known,
                  const long long* models, long long count, const Solution solution, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    const Index index = whole_at(models, job.index);
    Workspace& work = scratch<SolveTeam, Workspace>(shared, overflow, blockIdx.x);
    solution.reserve(index);
    add_segments<SolveTeam>(projections, job.index, segments, work.own, work.spare);
    const Factor& factor = solution.factor(index);
    const Projection& own = work.own.parts[0];
    Model& model = work.model;
    const auto entry = [&](int i, int j) { return bordered_entry(work.own, known, i, j); };

    const Real response = sqrt(own.products[P]);
    SolveTeam::clear(model);
    SolveTeam::sync();
    if (SolveTeam::lane() == 0) {
        model.status = REFINING, model.estimate.step = infinity(), model.estimate.response = response;
        model.estimate.center = mean_of(own.products[P + 1], factor.ones, factor.constant);
    }
    add_step(factor, own.products, model);
    Real size = size_of_terms<SolveTeam>(factor, model.coef, response);
    cross_gradient<SolveTeam>(entry, model, size, work.sums);
    if (SolveTeam::anyone(factor.frobenius > ONE_STEP_LIMIT)) {
        add_step(factor, work.sums.gradient, model);
        size = size_of_terms<SolveTeam>(factor, model.coef, response);
        cross_gradient<SolveTeam>(entry, model, size, work.sums);
    }
    correct<SolveTeam, CROSS>(work.sums, factor, model);
    if (SolveTeam::lane() == 0) {
        const Real status = final_cross_status(model.status, model.estimate.rss, size, factor.nobs, 0);
        model.status = projected_status(status, factor.status, response, own.magnitude, own.gaps);
        model.estimate.step = infinity();
    }
    SolveTeam::sync();
    if (job.stores) solution.store<SolveTeam>(index, model);
}
