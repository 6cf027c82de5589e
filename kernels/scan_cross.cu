// The cross products of each model of a scan: those of its own column are summed, and the rest copied.
//
// `others` is the transposed [X | y | 1], and `bounds` the largest magnitude in each of its rows. `known` is their own
// Cross, which has one column fewer.
#include "rows.cuh"
#include "cross.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) scan_cross(const __grid_constant__ Rows rows,
                                                                 const double* __restrict__ others,
                                                                 const double* __restrict__ bounds,
                                                                 const double* __restrict__ known, Cross* crosses) {
    constexpr int OTHERS = Q - 1, OWN = P - 1, T = SCAN_ROWS, LANES = ScanTeam::SIZE;
    constexpr int KNOWN_ENTRIES = OTHERS * Q / 2;
    const Job<ScanTeam> job(rows.count);
    const long long model = rows.model(job.index);
    TwoDoubleSum sums[OTHERS + 1] = {};
    for (long long first = ScanTeam::lane(); first < rows.n; first += T * LANES) {
        const Segment segment(rows, model, first, min(rows.n - first, (long long)T * LANES));
        double column[T], largest = 0, reach = 0;
        Pair weighed[T];
        int row[T];  // a row past the end reads the first again, with a zero
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const bool inside = t * LANES < segment.length;
            row[t] = inside ? t * LANES : 0;
            const double w = segment.weight(row[t]), value = segment.scanned(row[t]);
            column[t] = inside && w != 0 ? value : 0;
            weighed[t] = WEIGHTED ? two_product(w, column[t]) : Pair{column[t], 0};
            largest = fmax(largest, fabs(column[t])), reach += fabs(weighed[t].hi);
        }
        // Each tile has offsets of its own, so the column's norm need not be known beforehand.
#pragma unroll
        for (int j = 0; j <= OTHERS; ++j) {
            const double offset = 4 * reach * (j < OTHERS ? bounds[j] : largest);
            OffsetSum sum;
            sum.start(offset);
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const double other = j < OTHERS ? others[j * rows.n + first + row[t]] : column[t];
                sum.add_product(other, weighed[t].hi);
                if constexpr (WEIGHTED) sum.add_small_product(other, weighed[t].lo);
            }
            sums[j].add(__dsub_rn(sum.hi, offset));
            sums[j].lo += sum.lo;
        }
    }

    Cross& cross = crosses[job.index];
    double square = 0;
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
        cross.hi[ENTRIES + k] = known[KNOWN_ENTRIES + k] + (k == TALLIES - 1 && square == 0);
}
