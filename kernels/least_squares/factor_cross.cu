// The R factor of each model, by Cholesky of its Gram matrix in two doubles.
#include "least_squares/factor_cross.cuh"
#include "common/scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    factor_cross(Records<const Cross> crosses, long long count, Records<Triangle> triangles, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    const Triangle& triangle =
        scratch<SolveTeam, CrossFactor>(shared, overflow, blockIdx.x).of<SolveTeam>(crosses[job.index]);
    if (job.stores) SolveTeam::copy(triangles[job.index], triangle);
}
