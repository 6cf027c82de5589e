// The covariance of each model, from a meat that was summed over several segments.
#include "covariance/finish.cuh"
#include "common/scratch.cuh"

struct Workspace {
    BreadRoot root;
    Meat meat;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    finish_sandwich(Records<const Triangle> meats, const long long* models, long long count,
                    const __grid_constant__ Fitted fitted, const Covariance result, double* overflow) {
    const Job<SandwichTeam> job(blockIdx.x, count);
    const Index model = models ? whole_at(models, job.index) : job.index;
    auto& [root, meat] = scratch<SandwichTeam, Workspace>(shared, overflow, blockIdx.x);
    fitted.root.copy<SandwichTeam>(root.entries, model);
    SandwichTeam::copy(meat.sum, meats[job.index]);
    SandwichTeam::sync();
    meat.finish<SandwichTeam>(root, fitted, model, result, job.stores);
}
