// Gram matrices of [X | y | 1] in two doubles (double-double). A Cross holds the packed upper triangle of the high
// parts, then TALLIES scalars about the rows (nobs, log_weights, invalid, tiny), then the low parts.
#include "common/team.cuh"
#include "common/compensated.cuh"
#include "common/packed.cuh"
#include "records.h"

constexpr int ENTRIES = Q * (Q + 1) / 2, TALLIES = FIELDS_OF<Triangle> - ENTRIES;

__device__ inline int symmetric_place(int width, int i, int j) { return row_start(width, min(i, j)) + max(i, j); }

// The row and column of a place in a packed triangle.
__device__ inline void unpack_place(int place, int& i, int& j) {
    for (i = 0; row_start(Q, i + 1) + i + 1 <= place;) ++i;
    j = place - row_start(Q, i);
}

__device__ inline Pair entry_of(const Cross& cross, int i, int j) {
    const int place = symmetric_place(Q, i, j);
    return {cross.hi[place], cross.lo[place]};
}

// The small terms are added together first, so that successive calls wait for one addition.
__device__ inline void add_pair_product(TwoDoubleSum& sum, Pair a, Pair b) {
    const Pair product = two_product(a.hi, b.hi), total = two_sum(sum.hi, product.hi);
    sum.hi = total.hi, sum.lo += total.lo + fma(a.hi, b.lo, fma(a.lo, b.hi, product.lo));
}

__device__ inline void add_pair_product(TwoDoubleSum& sum, Pair a, Real b) {
    const Pair product = two_product(a.hi, b), total = two_sum(sum.hi, product.hi);
    sum.hi = total.hi, sum.lo += total.lo + fma(a.lo, b, product.lo);
}

__device__ inline Pair pair_product(Pair a, Pair b) {
    TwoDoubleSum product = {0, 0};
    add_pair_product(product, a, b);
    return two_sum(product.hi, product.lo);
}

__device__ inline void add_to_entry(Cross& cross, int place, Pair term) {
    const Pair sum = two_sum(cross.hi[place], term.hi);
    const Pair total = fast_two_sum(sum.hi, sum.lo + (cross.lo[place] + term.lo));
    cross.hi[place] = total.hi, cross.lo[place] = total.lo;
}

// cross += other, for the models where `when` holds. The caller synchronises before and after.
template <class Team>
__device__ void add_cross(Cross& cross, const Cross& other, Flag when = true) {
    for (int place = Team::lane(); place < ENTRIES; place += Team::SIZE)
        add_to_entry(cross, place, {when ? other.hi[place] : 0, when ? other.lo[place] : 0});
    for (int k = ENTRIES + Team::lane(); k < ENTRIES + TALLIES; k += Team::SIZE) cross.hi[k] += when ? other.hi[k] : 0;
}
