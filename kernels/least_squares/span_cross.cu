// The Gram matrix of [X | y | 1] over each model's span of rows, in two or three doubles. A GPU has a thread for each
// entry and for each tally. A CPU thread takes a whole model, and vectorises over its entries.
//
// Only the rows at the ends of a span are read. The rest come from a tree of partial sums (tree.cuh), which
// `rows.column` locates.
#include "least_squares/source.cuh"
#include "least_squares/cross.cuh"
#include "least_squares/tree.cuh"
#include "rules.h"
#include "common/scratch.cuh"

constexpr int FIELDS = ENTRIES + TALLIES, OWN_FIELDS = ON_HOST ? FIELDS : 1;

// A Cross, with WORDS doubles to an entry.
struct Node { double hi[FIELDS], lower[WORDS - 1][ENTRIES]; };

// The sums of OWN_FIELDS fields, from `first` on.
struct FieldSums {
    const int first;
    double* __restrict__ words;  // (WORDS, OWN_FIELDS)

    // Adds three terms, each about as small as the rounding of the one before. Two doubles ignore the last.
    __device__ __forceinline__ void add(int field, double term, double small = -0.0, double smallest = -0.0) {
        double* own = words + field - first;
        if constexpr (WORDS == 2) {
            TwoDoubleSum sum = {own[0], own[OWN_FIELDS]};
            sum.add(term);
            own[0] = sum.hi, own[OWN_FIELDS] = sum.lo + small;
        } else {
            ThreeDoubleSum sum = {own[0], own[OWN_FIELDS], own[2 * OWN_FIELDS]};
            sum.add(term), sum.add_small(small);
            own[0] = sum.hi, own[OWN_FIELDS] = sum.middle, own[2 * OWN_FIELDS] = sum.lo + smallest;
        }
    }

    __device__ __forceinline__ void add_product(int field, Pair a, double b, double smallest = -0.0) {
        const Pair product = two_product(a.hi, b), rest = two_product(a.lo, b), small = two_sum(product.lo, rest.hi);
        if constexpr (WEIGHTED) add(field, product.hi, small.hi, small.lo + rest.lo + smallest);
        else add(field, product.hi, product.lo);
    }

    __device__ void add_node(const Node& node, double discount) {
        for (int field = first; field < min(first + OWN_FIELDS, ENTRIES); ++field) {
            const double hi = node.hi[field], lo = node.lower[0][field], lowest = node.lower[WORDS - 2][field];
            if constexpr (DISCOUNTED) add_product(field, {hi, lo}, discount, lowest * discount);
            else add(field, hi, lo, lowest);
        }
        for (int field = max(first, ENTRIES); field < first + OWN_FIELDS; ++field)
            add(field, DISCOUNTED && field == ENTRIES + 1 ? node.hi[field] * discount : node.hi[field]);
    }

    __device__ void store(Node& node) const {
        for (int k = 0; k < OWN_FIELDS; ++k) {
            const Pair top = two_sum(words[k], words[OWN_FIELDS + k]);
            node.hi[first + k] = top.hi;
            if (first + k >= ENTRIES) continue;
            const Pair rest = WORDS == 2 ? Pair{top.lo, 0} : two_sum(top.lo, words[(WORDS - 1) * OWN_FIELDS + k]);
            node.lower[WORDS - 2][first + k] = rest.lo, node.lower[0][first + k] = rest.hi;
        }
    }

    __device__ void add_rows(const Source& source) {
        int top = 0, right = 0;
        if (!ON_HOST && first < ENTRIES) unpack_place(first, top, right);
        for (int i = 0; i < source.length; ++i) {
            const auto read_column = [&](int j) { return j < P ? source.entry(i, j) : j == P ? source.target(i) : 1; };
            double held[ON_HOST ? Q : 1];
            for (int j = 0; ON_HOST && j < Q; ++j) held[j] = read_column(j);
            const auto augmented = [&](int j) { return ON_HOST ? held[j] : read_column(j); };

            const double w = source.given_weight(i), discount = source.discount(i);
            bool missing = w != w, invalid = !(w >= 0) || !isfinite(w), tiny = w < TINY_VALUE;
            for (int j = 0; (OMIT || first + OWN_FIELDS > ENTRIES + 2) && j <= P; ++j) {
                const double value = augmented(j);
                missing |= value != value, invalid |= !isfinite(value), tiny |= (value != 0) & (fabs(value) < TINY_VALUE);
            }
            if (w == 0 || (OMIT && missing)) continue;
            for (int left = top; first < ENTRIES && left < (ON_HOST ? Q : top + 1); ++left) {
                const Pair x = WEIGHTED ? two_product(w * discount, augmented(left)) : Pair{augmented(left), 0};
                for (int j = max(left, right); j < (ON_HOST ? Q : right + 1); ++j)
                    add_product(ON_HOST ? row_start(Q, left) + j : first, x, augmented(j));
            }
            // In the order of Triangle's fields.
            for (int k = max(first - ENTRIES, 0); k < first + OWN_FIELDS - ENTRIES; ++k)
                add(ENTRIES + k, k == 0 ? 1 : k == 1 ? (DISCOUNTED ? discount : WEIGHTED ? log(w) : 0) : k == 2 ? invalid : tiny);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    span_cross(const __grid_constant__ Rows rows, const Tree tree, Node* crosses) {
    const long long index = Team<1, 1>::in_grid(blockIdx.x) * OWN_FIELDS, item = index / FIELDS;
    if (item >= rows.count) return;
    const long long model = rows.model(item);
    const Node* nodes = (const Node*)rows.batch.locate(rows.column, model);
    const long long begin = rows.place(rows.begin, model), end = rows.place(rows.end, model);
    double held[WORDS];
    FieldSums sums = {int(index % FIELDS), ON_HOST ? shared : held};
    for (int k = 0; k < WORDS * OWN_FIELDS; ++k) sums.words[k] = 0;
    const Split split = Split::of<LEAF_ROWS>(begin, end, tree.levels > 0);
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
        const long long first = side ? split.tail_begin : begin;
        sums.add_rows(Source(rows, model, first, (side ? end : split.head_end) - first));
    }
    for_each_node(split.first, split.stop, tree, [&](long long node, long long node_end, bool) {
        sums.add_node(nodes[node], rows.discount(rows.time_before(end), node_end));
    });
    sums.store(crosses[item]);
}
