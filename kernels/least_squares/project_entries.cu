// The products of project.cu for the rows of a sparse matrix, from their stored entries alone.
//
// `table` is the row-major [X | y | 1], with zeros in column OWN. A job takes one of a vector's `parts`, and WIDTH of the
// columns: on a GPU one, so that a warp reads a row together, and on the CPU as many as its vector registers hold.
#include "least_squares/projection.cuh"

constexpr int PANELS = ceil_div(Q, WIDTH), TILE = 32;

extern "C" __global__ void __launch_bounds__(THREADS)
    project_entries(const ValueType* __restrict__ values, const IndexType* __restrict__ indices,
                    const long long* __restrict__ bounds, long long count, long long parts, long long n,
                    const double* __restrict__ table, const double* __restrict__ weights, ProjectionInTwo* projections) {
    const Job<Team<1, 1>> job(blockIdx.x, count * parts * PANELS);
    if (!job.stores) return;
    const long long item = job.index / PANELS, vector = item / parts, part = item % parts;
    const int first = min(int(job.index % PANELS) * WIDTH, Q - WIDTH);  // the last panel overlaps the one before
    const long long share = (bounds[vector + 1] - bounds[vector] + parts - 1) / parts;
    const long long begin = bounds[vector] + part * share, end = min(begin + share, bounds[vector + 1]);

    double high[WIDTH] = {}, low[WIDTH] = {}, magnitude = 0;
    for (long long start = begin; start < end; start += TILE) {
        // A tile has sums of its own, so that the error of their low parts does not grow with the vector's length.
        double hi[WIDTH] = {}, lo[WIDTH] = {};
        for (long long at = start; at < min(start + TILE, end); ++at) {
            const long long row = min(max((long long)indices[at], 0ll), n - 1);
            const double w = WEIGHTED ? weights[row] : 1, v = w == 0 ? 0 : widen(values[at]);
            const Pair weighted = WEIGHTED ? two_product(w, v) : Pair{v, 0};
            magnitude += fabs(v);
#pragma unroll PANEL
            for (int j = 0; j < WIDTH; ++j) {
                const double stored = table[row * Q + first + j], other = first + j == OWN ? v : stored;
                TwoDoubleSum sum = {hi[j], lo[j]};
                sum.add_product(other, weighted.hi);
                if constexpr (WEIGHTED) sum.add_small_product(other, weighted.lo);
                hi[j] = sum.hi, lo[j] = sum.lo;
            }
        }
#pragma unroll PANEL
        for (int j = 0; j < WIDTH; ++j) {
            const Pair sum = two_sum(high[j], hi[j]), whole = two_sum(sum.hi, sum.lo + (low[j] + lo[j]));
            high[j] = whole.hi, low[j] = whole.lo;
        }
    }
    Projection* result = projections[item].parts;
#pragma unroll PANEL
    for (int j = 0; j < WIDTH; ++j) result[0].products[first + j] = high[j], result[1].products[first + j] = low[j];
    if (first == 0) result[0].magnitude = magnitude, result[1].magnitude = result[0].gaps = result[1].gaps = 0;
}
