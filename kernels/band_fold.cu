// Folds rows of WIDTH adjacent entries, in order of their first column, into banded triangles.
//
// A thread takes one segment of one series. If that is the WHOLE series, it writes the triangle. If not, it writes its
// part as rows that are again in order, to be folded in their turn: the row for column j goes to place
// j + segment * WIDTH, so the segments' rows neither meet nor leave gaps. Outputs have the series as their last axis.
#include "operand.cuh"
#include "band_window.cuh"

struct BandRows {
    Batch batch;
    Operand first, values, y, weights;
    long long n, k, count, segment_length, segments, omit;
};

// Without a number of blocks, the assembler spills a register to reach an occupancy of its own choosing.
extern "C" __global__ void __launch_bounds__(THREADS, WIDTH <= 4 ? 4 : 2)
    band_fold(const __grid_constant__ BandRows rows, double* out, int* out_first, double* tally) {
    const long long job = blockIdx.x * (long long)THREADS + threadIdx.x, count = rows.count;
    if (job >= count * rows.segments) return;
    const long long segment = WHOLE ? 0 : job / count, series = job - segment * count;
    const long long start = segment * rows.segment_length, end = min(start + rows.segment_length, rows.n);
    const char *firsts = rows.batch.locate(rows.first, series), *values = rows.batch.locate(rows.values, series);
    const char *ys = rows.batch.locate(rows.y, series), *weights = rows.batch.locate(rows.weights, series);
    const auto first_of = [&](long long row) { return __ldg((const int*)(firsts + row * rows.first.row)); };

    Window<double, WIDTH> window;
    int column = start ? first_of(start) : 0;
    // Writes the window's first row, and moves on. A row that starts `late` columns past a segment's last `column`
    // is padded with zeros in front, since the next segment may start at that same column.
    const auto release = [&](int late) {
        const long long place = column + late + segment * WIDTH;
        double* to = out + place * (WHOLE ? WIDTH + 1 : WIDTH + 2) * count + series;
        *to = window.d[0];
        if constexpr (!WHOLE) out_first[place * count + series] = column;
#pragma unroll
        for (int m = WHOLE; m < WIDTH; ++m) {
            const double entry = m ? window.u[0][m] : 1;
            if constexpr (WHOLE) to[m * count] = entry;
            else to[(1 + (m + late) % WIDTH) * count] = m + late < WIDTH ? entry : 0;
        }
        to[(WHOLE ? WIDTH : WIDTH + 1) * count] = window.z[0];
        window.shift();
    };

    double nobs = 0, total = 0, peak = 0;
    bool invalid = false;
    double next_y = start < end ? read<YType>(ys + start * rows.y.row) : 0;
    for (long long row = start; row < end; ++row) {
        double y = next_y, weight = WEIGHTED ? read<WeightType>(weights + row * rows.weights.row) : 1, x[WIDTH];
        if (row + 1 < end) next_y = read<YType>(ys + (row + 1) * rows.y.row);  // arrives during the rotations
#pragma unroll
        for (int m = 0; m < WIDTH; ++m) x[m] = read<double>(values + row * rows.values.row + m * rows.values.column);
        for (const int first = first_of(row); column < first; ++column) release(0);
        if (weight == 0 || (rows.omit && (isnan(y) || isnan(weight) || isnan(x[0])))) continue;
        invalid |= !(isfinite(y) && isfinite(x[0]) && isfinite(weight) && weight > 0);
        nobs += 1, total += weight, peak = fmax(peak, fabs(y));
        window.insert<WIDTH>(weight, x, y);
    }
    for (const int last = end < rows.n ? first_of(end) : rows.k - WIDTH; column < last; ++column) release(0);
    for (int late = 0; late < WIDTH; ++late) release(late);

    tally += segment * 5 * count + series;
    tally[RSS * count] = window.squares, tally[NOBS * count] = nobs, tally[INVALID * count] = invalid;
    tally[WEIGHT * count] = total, tally[PEAK * count] = peak;
}
