// Cholesky factors of the Gram matrices at the start of each record, in place.
#include "least_squares/solve.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) factor(double* records, long long size, long long count) {
    const Job<SolveTeam> job(blockIdx.x, count);
    if (job.stores) cholesky<SolveTeam, false>(records + job.index * size);  // a team is at least a warp
}
