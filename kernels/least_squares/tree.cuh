// Decomposes a span of rows into nodes of a segment tree. Its first level has a node, or leaf, for every LEAF_ROWS
// rows, and each later level a node for every FAN nodes of the level before.
#include "common/team.cuh"

// A span as a head, the aligned blocks `first` up to `stop` of UNIT elements, and a tail. If it holds no whole block,
// the head is all of it.
struct Split {
    Index first, stop, head_end, tail_begin;

    template <int UNIT>
    __device__ static Split of(Index begin, Index end, bool has_units) {
        const Index first = (begin + (UNIT - 1)) / UNIT, stop = end / UNIT;
        const Flag whole = has_units && first < stop;
        return {first, whole ? stop : first, whole ? first * UNIT : end, whole ? stop * UNIT : end};
    }
};

// A tree of `levels` levels over `length` rows. Unless it is 0, `squared` is the distance in bytes from each node to
// its counterpart with the squares of the discounts.
struct Tree { long long length, levels, squared; };

// Calls `take(node, end, when)` for the nodes that hold the leaves from `begin` up to `end`. A node's sums are discounted
// to its last row, which is just before its `end`. Each level takes the ends that do not fill a node of the next.
template <class Take>
__device__ void for_each_node(Index begin, Index end, const Tree& tree, Take take) {
    long long before = 0, length = tree.length / LEAF_ROWS, rows = LEAF_ROWS;
    for (int level = 0; level < tree.levels && any(begin < end); ++level) {
        const Split split = Split::of<FAN>(begin, end, level + 1 < tree.levels);
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
            const Index last = side ? end : split.head_end;
            for (Index node = side ? split.tail_begin : begin; any(node < last); node += 1)
                take(before + node, (node + 1) * rows, node < last);
        }
        begin = split.first, end = split.stop, before += length, length /= FAN, rows *= FAN;
    }
}
