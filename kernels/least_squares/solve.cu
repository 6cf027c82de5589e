// The rank, R^-1 and the unrefined coefficients of each model, from its R factor or, if FROM_GRAM, its Gram matrix.
#include "least_squares/solve.cuh"
#include "common/scratch.cuh"

struct Workspace {
    Triangle triangle;
    Factor factor;
    Model model;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    solve(Records<const Triangle> triangles, const long long* models, long long count, const Solution solution,
          const Settings settings, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    const Index index = models ? whole_at(models, job.index) : job.index;
    Workspace& work = scratch<SolveTeam, Workspace>(shared, overflow, blockIdx.x);
    SolveTeam::copy(work.triangle, triangles[job.index]);
    SolveTeam::sync();
    if constexpr (FROM_GRAM) cholesky<SolveTeam>(work.triangle.entries);
    Solver<SolveTeam>{work.triangle, work.factor, work.model}.solve(settings, index, FROM_GRAM);
    if (!job.stores) return;
    SolveTeam::copy(solution.factor(index), work.factor);
    solution.store<SolveTeam>(index, work.model);
}
