// A x for a symmetric matrix, or with RELAX one step of the polynomial preconditioner:
// x + momentum (x - previous) + gain (r - A x), where `out` holds `previous` until it is overwritten.
#include "sparse/csr.cuh"

using RowTeam = Team<1, LANES>;

// A symmetric matrix by its upper diagonals: data[d * rows + i] is entry (i, i + offsets[d]).
struct Diagonals {
    const Value* data;
    const long long* offsets;
    long long count, rows, columns;
};

__device__ inline double row_times(const Diagonals& A, long long row, const double* x) {
    double above = __ldg(A.data + row) * __ldg(x + row), below = 0;
#pragma unroll 4
    for (int d = 1; d < A.count; ++d) {
        const long long offset = __ldg(A.offsets + d);
        const Value* entry = A.data + d * A.rows + row;
        if (row + offset < A.rows) above += __ldg(entry) * __ldg(x + row + offset);
        if (row >= offset) below += __ldg(entry - offset) * __ldg(x + row - offset);
    }
    return above + below;
}

__device__ inline double row_times(const Csr<Value>& A, long long row, const double* x) {
    double sum = 0;
    const long long end = A.indptr[row + 1];
    for (long long at = A.indptr[row] + RowTeam::lane(); at < end; at += LANES)
        sum += __ldg(A.data + at) * __ldg(x + __ldg(A.indices + at));
    return RowTeam::sum(sum);
}

template <bool> struct Storage { using Matrix = Diagonals; };
template <> struct Storage<true> { using Matrix = Csr<Value>; };

// One struct, which the launcher packs once, since a launch costs the host about as much time as the GPU.
struct Step {
    Storage<COMPRESSED>::Matrix A;
    long long size;
    double momentum, gain;
};

// `x` holds size / rows vectors, one after the other.
extern "C" __global__ void __launch_bounds__(THREADS) sparse_product(const __grid_constant__ Step step, const double* x,
                                                                     const double* r, double* out) {
    const Job<RowTeam> job(blockIdx.x, step.size);
    const long long at = job.index, row = RELAX ? at : at % step.A.rows;
    const double product = row_times(step.A, row, x + (at - row));
    if (!job.stores || RowTeam::lane() > 0) return;
    out[at] = RELAX ? x[at] + step.momentum * (x[at] - out[at]) + step.gain * (r[at] - product) : product;
}
