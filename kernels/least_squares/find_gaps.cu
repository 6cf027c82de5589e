// Lists the rows in which each model's own vector is missing, from `bounds[item]` up to `bounds[item + 1]` of `found`.
// Rows of weight 0 are left out, as they are from the count of gaps in a Projection.
#include "least_squares/source.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    find_gaps(const __grid_constant__ Rows rows, const double* __restrict__ weights, const long long* __restrict__ bounds,
              long long* __restrict__ found) {
    const Job<Team<1, 1>> job(blockIdx.x, rows.count);
    if (!job.stores) return;
    const Source source(rows, rows.model(job.index), 0, 0);
    const double missing = rows.missing;
    const long long step = rows.column.row, n = rows.n, end = bounds[job.index + 1];
    long long place = bounds[job.index];
    for (long long first = 0; first < n && place < end; first += 32) {
        // Flags for a whole run of rows need no branch, so the CPU's compiler makes them in vectors.
        unsigned gaps = 0;
        const auto flag = [&](int k) {
            const Real value = read<ColumnType>(source.column + (first + k) * (CONTIGUOUS ? sizeof(ColumnType) : step));
            const bool is_code = sizeof(ColumnType) == 1 ? int(value) == int(missing) : value == missing;
            gaps |= unsigned(is_code | (value != value)) << k;
        };
        if (first + 32 <= n) for (int k = 0; k < 32; ++k) flag(k);
        else for (int k = 0; first + k < n; ++k) flag(k);
        for (; gaps && place < end; gaps &= gaps - 1) {
            const long long row = first + __ffs(gaps) - 1;
            if (!MASKED || weights[row] != 0) found[place++] = row;
        }
    }
}
