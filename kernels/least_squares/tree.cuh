// Finds the nodes that make up a span of rows. The first level of a tree has a node for every LEAF_ROWS of its rows,
// and each later one a node for every FAN of the level before.
#include "common/team.cuh"

// The whole units in a span, and the two ends that are left. Without any, the head is all of it.
struct Split {
    Index first, stop, head_end, tail_begin;

    template <int UNIT>
    __device__ static Split of(Index begin, Index end, bool has_units) {
        const Index first = (begin + (UNIT - 1)) / UNIT, stop = end / UNIT;
        const Flag whole = has_units && first < stop;
        return {first, whole ? stop : first, whole ? first * UNIT : end, whole ? stop * UNIT : end};
    }
};

// Calls `take(node, when)` for the nodes that hold the leaves from `begin` up to `end`, of a tree over `length` rows.
// Each level takes the ends that do not fill a node of the next.
template <class Take>
__device__ void for_each_node(Index begin, Index end, long long length, long long levels, Take take) {
    long long before = 0;
    length /= LEAF_ROWS;
    for (int level = 0; level < levels && any(begin < end); ++level) {
        const Split split = Split::of<FAN>(begin, end, level + 1 < levels);
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
            const Index last = side ? end : split.head_end;
            for (Index node = side ? split.tail_begin : begin; any(node < last); node += 1)
                take(before + node, node < last);
        }
        begin = split.first, end = split.stop, before += length, length /= FAN;
    }
}
