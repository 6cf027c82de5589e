// A Projection is the one column of a model's Cross that is its own, at place OWN of [X | y | 1]. The rest is shared.
#include "least_squares/cross.cuh"

// Two records that add up to the Projection of a segment.
struct ProjectionInTwo { Projection parts[2]; };

// Adds up the segments of model number `item`, in `total`. The whole team calls, and may read it on return.
template <class Team>
__device__ void add_segments(Records<const ProjectionInTwo> projections, Index item, long long segments,
                             ProjectionInTwo& total, ProjectionInTwo& spare) {
    Team::copy(total, projections[item * segments]);
    Team::sync();
    for (long long segment = 1; segment < segments; ++segment) {
        Team::copy(spare, projections[item * segments + segment]);
        Team::sync();
        Real *hi = (Real*)&total.parts[0], *lo = (Real*)&total.parts[1];
        const Real *more_hi = (Real*)&spare.parts[0], *more_lo = (Real*)&spare.parts[1];
        for (int k = Team::lane(); k < FIELDS_OF<Projection>; k += Team::SIZE) {
            const Pair sum = two_sum(hi[k], more_hi[k]), whole = two_sum(sum.hi, sum.lo + (lo[k] + more_lo[k]));
            hi[k] = whole.hi, lo[k] = whole.lo;
        }
        Team::sync();
    }
}

// Entry (i, j) of a model's Cross. `known` is the Cross of the shared columns, with zeros for the model's own.
__device__ inline Pair bordered_entry(const ProjectionInTwo& own, const double* known, int i, int j) {
    if (i == OWN || j == OWN) return {own.parts[0].products[i + j - OWN], own.parts[1].products[i + j - OWN]};
    const int place = symmetric_place(Q, i, j);
    return {known[place], known[ENTRIES + TALLIES + place]};
}
