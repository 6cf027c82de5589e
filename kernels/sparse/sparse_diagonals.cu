// Sorts the entries of a square matrix into diagonals. LANES threads share a row.
#include "sparse/csr.cuh"

struct Offsets {
    const long long* values;
    long long count;
};

// With MARK, `out` (rows) gets 1 at each distance from the main diagonal that has an entry. Otherwise `offsets` lists
// all of those, rising, and the entries are added to `out` (2, count, rows): the upper triangle, then the lower one.
extern "C" __global__ void __launch_bounds__(THREADS) sparse_diagonals(const __grid_constant__ Csr<double> A,
                                                                       Offsets offsets, Out* out) {
    using RowTeam = Team<1, LANES>;
    const long long row = RowTeam::in_grid(blockIdx.x);
    if (row >= A.rows) return;
    const long long end = A.indptr[row + 1];
    for (long long at = A.indptr[row] + RowTeam::lane(); at < end; at += LANES) {
        const long long column = A.indices[at], first = min(row, column), distance = row + column - 2 * first;
        if constexpr (MARK) {
            // Most rows have the same distances, and writes to one address serialise.
            if (!out[distance]) out[distance] = 1;
        } else {
            long long slot = 0;
            for (long long last = offsets.count - 1; slot < last;) {
                const long long middle = (slot + last) / 2;
                if (__ldg(offsets.values + middle) < distance) slot = middle + 1;
                else last = middle;
            }
            double* upper = (double*)out + slot * A.rows + first;
            if (column >= row) atomicAdd(upper, A.data[at]);
            if (column <= row) atomicAdd(upper + offsets.count * A.rows, A.data[at]);
        }
    }
}
