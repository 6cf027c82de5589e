// B'Wz for `count` responses. LANES threads share a row. The additions are atomic, so results repeat only to rounding.
#include "sparse/csr.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) moments(const __grid_constant__ Csr<double> B,
                                                              const double* weights, const double* z, long long count,
                                                              double* sums) {
    using RowTeam = Team<1, LANES>;
    const long long job = RowTeam::in_grid(blockIdx.x);
    if (job >= count * B.rows) return;
    const long long response = count == 1 ? 0 : job / B.rows, row = job - response * B.rows;
    const double weighted = weights[row] * z[job];
    const long long end = B.indptr[row + 1];
    for (long long at = B.indptr[row] + RowTeam::lane(); at < end; at += LANES)
        atomicAdd(sums + response * B.columns + B.indices[at], weighted * B.data[at]);
}
