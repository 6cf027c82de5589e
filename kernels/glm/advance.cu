// Solves for each model's step from its accumulated sums, and updates its state.
#include "glm/advance.cuh"
#include "common/scratch.cuh"

struct Workspace {
    Accumulator accumulator;
    Iterate iterate;
    Factor factor;
    Advancer advancer;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    advance(Records<const Accumulator> accumulators, const long long* models, long long count, const Solution solution,
            const Uniform<IrlsControl> control, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    const Index index = models ? whole_at(models, job.index) : job.index;
    Workspace& work = scratch<SolveTeam, Workspace>(shared, overflow, blockIdx.x);
    SolveTeam::copy(work.accumulator, accumulators[job.index]);
    SolveTeam::copy(work.iterate, iterate_of(solution, index));
    SolveTeam::copy(work.factor, solution.factor(index));
    SolveTeam::sync();
    work.advancer.advance<SolveTeam, PHASE>(work.accumulator, work.iterate, work.factor, control, true);
    if (!job.stores) return;
    SolveTeam::copy(iterate_of(solution, index), work.iterate);
    SolveTeam::copy(solution.factor(index), work.factor);
    store_results<SolveTeam>(solution, index, work.iterate, work.factor);
}
