// The cross products of each model of a scan: those of its own column are summed, and the rest copied.
//
// `others` is the transposed [X | y | 1], `padded` with zeros to whole tiles, and `bounds` the largest magnitude in each
// of its rows. `known` is their own Cross, which has one column fewer.
#include "least_squares/source.cuh"
#include "least_squares/cross.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) scan_cross(
        const __grid_constant__ Rows rows,
        const double* __restrict__ others, long long padded,
        const double* __restrict__ weights,
        const double* __restrict__ bounds,
        const double* __restrict__ known, Records<Cross> crosses) {
    constexpr int OTHERS = Q - 1, OWN = P - 1, T = SCAN_ROWS, LANES = ScanTeam::SIZE;
    constexpr int KNOWN_ENTRIES = OTHERS * Q / 2;
    const Job<ScanTeam> job(blockIdx.x, rows.count);
    const Index model = rows.model(job.index);
    TwoDoubleSum sums[OTHERS + 1] = {};
    constexpr int HEIGHT = T * LANES;
    __shared__ double staged[OTHERS][ON_HOST ? 1 : HEIGHT];  // every team of the block takes the same rows
    const Source source(rows, model, 0, 0);
    for (long long first = 0; first < rows.n; first += HEIGHT) {
        const int length = int(min(rows.n - first, (long long)HEIGHT));
        const Address start = source.column + first * rows.column.row;
        Real column[T], largest = 0, reach = 0;
        read_turns<ScanTeam, ColumnType>(column, start, rows.column.row, length);
        const int ahead = int(min(rows.n - first - HEIGHT, (long long)HEIGHT));
        prefetch<ScanTeam, ColumnType>(start + HEIGHT * rows.column.row, rows.column.row, ahead);
        __syncthreads();
#pragma unroll
        for (int j = 0; !ON_HOST && j < OTHERS; ++j) {
            for (int i = threadIdx.x; i < HEIGHT; i += THREADS) staged[j][i] = others[j * padded + first + i];
        }
        __syncthreads();
        Pair weighed[T];
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = t * LANES + ScanTeam::lane();
            const double w = i >= length ? 0 : WEIGHTED ? weights[first + i] : 1;
            column[t] = w == 0 ? 0 : source.unless_missing(column[t]);
            weighed[t] = WEIGHTED ? two_product(w, column[t]) : Pair{column[t], 0};
            largest = fmax(largest, fabs(column[t])), reach += fabs(weighed[t].hi);
        }
        // Each tile has offsets of its own, so the column's norm need not be known beforehand.
#pragma unroll
        for (int j = 0; j <= OTHERS; ++j) {
            const Real offset = 4 * reach * (j < OTHERS ? bounds[j] : largest);
            OffsetSum sum;
            sum.start(offset);
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const int i = t * LANES + ScanTeam::lane();
                const Real other = j == OTHERS ? column[t] : ON_HOST ? others[j * padded + first + i] : staged[j % OTHERS][i];
                sum.add_product(other, weighed[t].hi);
                if constexpr (WEIGHTED) sum.add_small_product(other, weighed[t].lo);
            }
            sums[j].add(__dsub_rn(sum.hi, offset));
            sums[j].lo += sum.lo;
        }
    }

    auto&& cross = output(crosses[job.index]);
    Real square = 0;
#pragma unroll
    for (int j = 0; j <= OTHERS; ++j) {
        const Pair total = sums[j].total<1, LANES>(0);
        const int place = symmetric_place(Q, OWN, j == OTHERS ? OWN : j + (j >= OWN));
        if (job.stores && ScanTeam::lane() == j % LANES) cross.hi[place] = total.hi, cross.lo[place] = total.lo;
        square = total.hi;
    }
    if (!job.stores) return;
    for (int i = 0; i < OTHERS; ++i) {
        for (int j = i + ScanTeam::lane(); j < OTHERS; j += LANES) {
            const int from = row_start(OTHERS, i) + j, to = row_start(Q, i + (i >= OWN)) + j + (j >= OWN);
            cross.hi[to] = known[from], cross.lo[to] = known[KNOWN_ENTRIES + TALLIES + from];
        }
    }
    // The last tally is `tiny`: a square of 0 may have underflowed.
    for (int k = ScanTeam::lane(); k < TALLIES; k += LANES)
        cross.hi[ENTRIES + k] = known[KNOWN_ENTRIES + k] + one_if(k == TALLIES - 1 && square == 0);
}
