// B'WB by diagonals, where every row of B has its entries at the same distances from its first.
#include "sparse/csr.cuh"

struct Sizes { long long width, pairs, diagonals; };
struct EntryPair { long long a, b, diagonal, distance; };  // `distance` is that of entry a from the row's first

// A thread sums the products of one pair of entries over ROWS_PER_THREAD rows, and adds atomically only when the column
// changes, so sorted rows hardly contend. `sums` is (columns, diagonals), then one number that is nonzero if any row
// breaks the pattern; such rows cause no access out of bounds. Results repeat only to rounding.
extern "C" __global__ void __launch_bounds__(THREADS) stencil_gram(const __grid_constant__ Csr<double> B, Sizes sizes,
                                                                   const EntryPair* pairs, const double* weights,
                                                                   double* sums) {
    const long long job = blockIdx.x * (long long)THREADS + threadIdx.x, start = job / sizes.pairs * ROWS_PER_THREAD;
    if (start >= B.rows) return;
    const EntryPair pair = pairs[job % sizes.pairs];
    const long long end = min(start + ROWS_PER_THREAD, B.rows);
    bool broken = false;
    ColumnIndex column = __ldg(B.indices + start * sizes.width + pair.a);
    double sum = 0;
#pragma unroll 4
    for (long long row = start; row < end; ++row) {
        const long long at = row * sizes.width;
        const ColumnIndex here = __ldg(B.indices + at + pair.a);
        const double term = __ldg(weights + row) * __ldg(B.data + at + pair.a) * __ldg(B.data + at + pair.b);
        broken |= __ldg(B.indptr + row) != at || here - __ldg(B.indices + at) != pair.distance;
        if (here != column) {
            atomicAdd(sums + column * sizes.diagonals + pair.diagonal, sum);
            column = here, sum = 0;
        }
        sum += term;
    }
    atomicAdd(sums + column * sizes.diagonals + pair.diagonal, sum);
    if (broken) atomicAdd(sums + B.columns * sizes.diagonals, 1.0);
}
