// Givens QR of banded matrices whose rows have WIDTH adjacent entries, and are sorted by their first column.
//
// A thread takes one segment of one series. If that is the WHOLE series, it writes the R factor. If not, it writes the
// segment's R as sorted rows for the next level of TSQR: the row for column j goes to place j + segment * WIDTH, so the
// segments' rows neither overlap nor leave gaps. Outputs have the series as their last axis.
#include "common/operand.cuh"
#include "pspline/band_givens.cuh"

struct BandRows {
    Batch batch;
    Operand first, values, y, weights;
    long long n, k, count, segment_length, segments, omit;
};

// Without a minimum number of blocks, ptxas spills a register to reach an occupancy of its own choosing.
extern "C" __global__ void __launch_bounds__(THREADS, WIDTH <= 4 ? 4 : 2)
    band_qr(const __grid_constant__ BandRows rows, double* out, int* out_first, double* tally) {
    const long long count = rows.count;
    const Job<Team<1, 1>> job(blockIdx.x, count * rows.segments);
    if (!job.stores) return;
    static_assert(PACK == 1 || WHOLE, "the series of a pack share their points, and move through the columns together");
    const long long segment = WHOLE ? 0 : nth(job.index, 0) / count;
    const Index series = job.index - segment * count;
    const long long start = segment * rows.segment_length, end = min(start + rows.segment_length, rows.n);
    const Address firsts = rows.batch.locate(rows.first, series), values = rows.batch.locate(rows.values, series);
    const Address ys = rows.batch.locate(rows.y, series), weights = rows.batch.locate(rows.weights, series);
    const auto first_of = [&](long long row) { return __ldg((const int*)nth(firsts + row * rows.first.row, 0)); };
    const Doubles own(out, series);

    ActiveRows<Real, WIDTH> active;
    int column = start ? first_of(start) : 0;
    // Writes the first active row, which is now final. A row that starts `late` columns past a segment's last `column`
    // is padded with leading zeros, since the next segment may start at that same column.
    const auto release = [&](int late) {
        const long long place = column + late + segment * WIDTH, to = place * (WHOLE ? WIDTH + 1 : WIDTH + 2) * count;
        own.put(to, active.d[0]);
        if constexpr (!WHOLE) out_first[place * count + nth(series, 0)] = column;
#pragma unroll
        for (int m = WHOLE; m < WIDTH; ++m) {
            const Real entry = m ? active.u[0][m] : 1;
            if constexpr (WHOLE) own.put(to + m * count, entry);
            else own.put(to + (1 + (m + late) % WIDTH) * count, m + late < WIDTH ? entry : 0);
        }
        own.put(to + (WHOLE ? WIDTH : WIDTH + 1) * count, active.z[0]);
        active.shift();
    };

    Real nobs = 0, total = 0, peak = 0;
    Flag invalid = false;
    Real next_y = start < end ? read<YType>(ys + start * rows.y.row) : 0;
    for (long long row = start; row < end; ++row) {
        Real y = next_y, weight = WEIGHTED ? read<WeightType>(weights + row * rows.weights.row) : 1, x[WIDTH];
        if (row + 1 < end) next_y = read<YType>(ys + (row + 1) * rows.y.row);  // arrives during the rotations
#pragma unroll
        for (int m = 0; m < WIDTH; ++m) x[m] = read<double>(values + row * rows.values.row + m * rows.values.column);
        for (const int first = first_of(row); column < first; ++column) release(0);
        const Flag counts = !(weight == 0 || (rows.omit != 0 && (isnan(y) || isnan(weight) || isnan(x[0]))));
        if (!any(counts)) continue;
        invalid |= counts && !(isfinite(y) && isfinite(x[0]) && isfinite(weight) && weight > 0);
        set(counts, nobs, nobs + 1), set(counts, total, total + weight), set(counts, peak, fmax(peak, fabs(y)));
#pragma unroll
        for (int m = 0; m < WIDTH; ++m) set(!counts, x[m], 0);
        active.insert<WIDTH>(counts ? weight : 0, x, counts ? y : 0, !counts);
    }
    for (const int last = end < rows.n ? first_of(end) : rows.k - WIDTH; column < last; ++column) release(0);
    for (int late = 0; late < WIDTH; ++late) release(late);

    const Doubles sums(tally, segment * 5 * count + series);
    sums.put(RSS * count, active.squares), sums.put(NOBS * count, nobs), sums.put(INVALID * count, one_if(invalid));
    sums.put(WEIGHT * count, total), sums.put(PEAK * count, peak);
}
