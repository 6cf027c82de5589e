// Fits each model from its Gram matrix in two doubles, which is the sum of `parts` consecutive records.
#include "least_squares/from_cross.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fit_cross(Records<const Cross> crosses, long long parts, const long long* models, long long count,
              const Solution solution, const Settings settings, long long overlapping, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    CrossFit& work = scratch<SolveTeam, CrossFit>(shared, overflow, blockIdx.x);
    SolveTeam::copy(work.cross, crosses[job.index * parts]);
    SolveTeam::sync();
    for (long long part = 1; part < parts; ++part) {
        SolveTeam::copy(work.cholesky.R, crosses[job.index * parts + part]);
        SolveTeam::sync();
        add_cross<SolveTeam>(work.cross, work.cholesky.R);
        SolveTeam::sync();
    }
    work.fit<SolveTeam>(solution, models ? whole_at(models, job.index) : job.index, settings, overlapping, job.stores);
}
