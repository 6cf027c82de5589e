// One correction of iterative refinement for each model, from its Sums, which lie `step` records apart.
#include "least_squares/correct.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) correction(Records<const Sums> sums, long long step,
                                                                 const long long* models, long long count,
                                                                 const Solution solution, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    const Index index = models ? whole_at(models, job.index) : job.index;
    Model& model = scratch<SolveTeam, Model>(shared, overflow, blockIdx.x);
    solution.load<SolveTeam>(index, model);
    const Flag active = model.status == REFINING;
    correct<SolveTeam, LEVEL>(sums[job.index * step], solution.factor(index), model);
    if (job.stores && any(active)) solution.store<SolveTeam>(index, model);
}
