// The cross products of each ragged model. A GPU has a thread for each entry, and for each tally. The CPU takes a whole
// model, with its entries in vectors.
//
// Whole blocks of rows come from a tree, which `rows.column` locates. Its first level has a node for every LEAF_ROWS
// of the `length` rows, and each later one a node for every FAN of the level before.
#include "source.cuh"
#include "cross.cuh"
#include "rules.h"
#include "scratch.cuh"

constexpr int FIELDS = ENTRIES + TALLIES, OWN_FIELDS = ON_HOST ? FIELDS : 1;

// The sums of OWN_FIELDS fields, from `first` on.
struct Share {
    const int first;
    double *__restrict__ hi, *__restrict__ lo;

    template <class Change>
    __device__ __forceinline__ void update(int field, Change change) {
        TwoDoubleSum sum = {hi[field - first], lo[field - first]};
        change(sum);
        hi[field - first] = sum.hi, lo[field - first] = sum.lo;
    }

    __device__ void add_node(const Cross& node) {
        for (int field = first; field < min(first + OWN_FIELDS, ENTRIES); ++field)
            update(field, [&](TwoDoubleSum& sum) { sum.add(node.hi[field]), sum.lo += node.lo[field]; });
        for (int field = max(first, ENTRIES); field < first + OWN_FIELDS; ++field)
            update(field, [&](TwoDoubleSum& sum) { sum.add(node.hi[field]); });
    }

    __device__ void add_rows(const Source& source) {
        int top = 0, right = 0;
        if (!ON_HOST && first < ENTRIES) unpack_place(first, top, right);
        for (int i = 0; i < source.length; ++i) {
            const auto read_column = [&](int j) { return j < P ? source.entry(i, j) : j == P ? source.target(i) : 1; };
            double held[ON_HOST ? Q : 1];
            for (int j = 0; ON_HOST && j < Q; ++j) held[j] = read_column(j);
            const auto augmented = [&](int j) { return ON_HOST ? held[j] : read_column(j); };

            const double w = source.weight(i);
            bool missing = w != w, invalid = !(w >= 0) || !isfinite(w), tiny = w < TINY_VALUE;
            for (int j = 0; (OMIT || first + OWN_FIELDS > ENTRIES + 2) && j <= P; ++j) {
                const double value = augmented(j);
                missing |= value != value, invalid |= !isfinite(value), tiny |= (value != 0) & (fabs(value) < TINY_VALUE);
            }
            if (w == 0 || (OMIT && missing)) continue;
            for (int left = top; first < ENTRIES && left < (ON_HOST ? Q : top + 1); ++left) {
                const Pair x = WEIGHTED ? two_product(w, augmented(left)) : Pair{augmented(left), 0};
                for (int j = max(left, right); j < (ON_HOST ? Q : right + 1); ++j)
                    update(ON_HOST ? row_start(Q, left) + j : first, [&](TwoDoubleSum& sum) {
                        sum.add_product(x.hi, augmented(j));
                        if constexpr (WEIGHTED) sum.add_small_product(x.lo, augmented(j));
                    });
            }
            // In the order of Triangle's fields.
            for (int k = max(first - ENTRIES, 0); k < first + OWN_FIELDS - ENTRIES; ++k)
                update(ENTRIES + k, [&](TwoDoubleSum& sum) {
                    sum.add(k == 0 ? 1 : k == 1 ? (WEIGHTED ? log(w) : 0) : k == 2 ? invalid : tiny);
                });
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    span_cross(const __grid_constant__ Rows rows, long long length, long long levels, Cross* crosses) {
    const long long index = Team<1, 1>::in_grid(blockIdx.x) * OWN_FIELDS, item = index / FIELDS;
    if (item >= rows.count) return;
    const long long model = rows.model(item);
    const Cross* nodes = (const Cross*)rows.batch.locate(rows.column, model);
    long long begin = rows.place(rows.begin, model), end = rows.place(rows.end, model);
    double held[2];
    Share share = {int(index % FIELDS), ON_HOST ? shared : held, (ON_HOST ? shared : held) + OWN_FIELDS};
    for (int k = 0; k < OWN_FIELDS; ++k) share.hi[k] = share.lo[k] = 0;
    // Level -1 is the rows. Each level takes the ends of the span that do not fill a node of the next.
    for (int level = -1; level < levels && begin < end; ++level) {
        const auto add = [&](long long from, long long to) {
            if (level < 0) return share.add_rows(Source(rows, model, from, to - from));
            for (long long node = from; node < to; ++node) share.add_node(nodes[node]);
        };
        const long long unit = level < 0 ? LEAF_ROWS : FAN;
        const auto in_units = [&](long long count) { return level < 0 ? count / LEAF_ROWS : count / FAN; };
        const long long first = in_units(begin + unit - 1), stop = in_units(end);
        const bool whole = first < stop && level + 1 < levels;
#pragma unroll 1
        for (int side = 0; side < (whole ? 2 : 1); ++side)
            add(side ? stop * unit : begin, whole && !side ? first * unit : end);
        begin = first, end = whole ? stop : first;
        if (level >= 0) nodes += length;
        length = in_units(length);
    }
    for (int k = 0; k < OWN_FIELDS; ++k) {
        const Pair total = two_sum(share.hi[k], share.lo[k]);
        crosses[item].hi[share.first + k] = total.hi;
        if (share.first + k < ENTRIES) crosses[item].lo[share.first + k] = total.lo;
    }
}
