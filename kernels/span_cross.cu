// The cross products of each ragged model: one thread for each entry, and for each tally.
//
// Whole blocks of rows come from a tree, which `rows.column` locates. Its first level has a node for every LEAF_ROWS
// of the `length` rows, and each later one a node for every `fan` of the level before.
#include "rows.cuh"
#include "cross.cuh"

// Column j of [X | y | 1].
__device__ double augmented(const Segment& segment, int i, int j) {
    return j < P ? segment.entry(i, j) : j == P ? segment.target(i) : 1;
}

__device__ void add_rows(const Segment& segment, int field, TwoDoubleSum& sum) {
    int left = 0, right = 0;
    if (field < ENTRIES) unpack_place(field, left, right);
    for (int i = 0; i < segment.length; ++i) {
        const double w = segment.weight(i);
        bool missing = w != w, invalid = !(w >= 0) || !isfinite(w), tiny = w < TINY_VALUE;
        for (int j = 0; (OMIT || field >= ENTRIES + 2) && j <= P; ++j) {
            const double value = augmented(segment, i, j);
            missing |= value != value, invalid |= !isfinite(value), tiny |= value != 0 && fabs(value) < TINY_VALUE;
        }
        if (w == 0 || (OMIT && missing)) continue;
        if (field < ENTRIES) {
            const double x = augmented(segment, i, left);
            add_pair_product(sum, WEIGHTED ? two_product(w, x) : Pair{x, 0}, {augmented(segment, i, right), 0});
        } else {  // in the order of Triangle's fields
            sum.add(field == ENTRIES ? 1 : field == ENTRIES + 1 ? log(w) : field == ENTRIES + 2 ? invalid : tiny);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) span_cross(const __grid_constant__ Rows rows, long long length,
                                                                 long long fan, long long levels, Cross* crosses) {
    const long long index = blockIdx.x * (long long)blockDim.x + threadIdx.x, item = index / (ENTRIES + TALLIES);
    const int field = index % (ENTRIES + TALLIES);
    if (item >= rows.count) return;
    const long long model = rows.model(item);
    const Cross* nodes = (const Cross*)rows.batch.locate(rows.column, model);
    long long begin = rows.place(rows.begin, model), end = rows.place(rows.end, model);
    TwoDoubleSum sum = {0, 0};
    // Level -1 is the rows. Each level takes the ends of the span that do not fill a node of the next.
    for (int level = -1; level < levels && begin < end; ++level) {
        const auto add = [&](long long from, long long to) {
            if (level < 0) return add_rows(Segment(rows, model, from, to - from), field, sum);
            for (long long node = from; node < to; ++node) {
                sum.add(nodes[node].hi[field]);
                if (field < ENTRIES) sum.lo += nodes[node].lo[field];
            }
        };
        const long long unit = level < 0 ? LEAF_ROWS : fan, first = (begin + unit - 1) / unit, stop = end / unit;
        const bool whole = first < stop && level + 1 < levels;
#pragma unroll 1
        for (int side = 0; side < (whole ? 2 : 1); ++side)
            add(side ? stop * unit : begin, whole && !side ? first * unit : end);
        begin = first, end = whole ? stop : first;
        if (level >= 0) nodes += length;
        length /= unit;
    }
    const Pair total = two_sum(sum.hi, sum.lo);
    crosses[item].hi[field] = total.hi;
    if (field < ENTRIES) crosses[item].lo[field] = total.lo;
}
