// The Gram matrix of [X | y | 1] for each segment, in two doubles, from one read of its rows. For the CPU only. If
// FITS, a segment is a whole model, which is then fitted from the matrix; otherwise the matrix is stored.
//
// Unlike Householder QR, the sums wait for no square root or division, and refinement needs no second read. With a TREE
// of partial sums (tree.cuh), which `rows.column` locates, only the rows at the ends of a span are read.
#include "least_squares/rows.cuh"
#include "least_squares/from_cross.cuh"
#include "least_squares/tree.cuh"
#include "common/scratch.cuh"

using Lane = Team<1, 1>;

// Buffers up to TILES tiles of rows, and then adds their products to a Cross. Entry (i, j) of a buffer is an OffsetSum
// with offset 4 |x_i| |x_j|, by Cauchy-Schwarz, and so has an error of about CROSS_ROUNDING |x_i| |x_j|.
struct CrossAccumulator {
    static constexpr int T = 8, TILES = 4;
    static constexpr int MOST = PACK < 8 ? 5 : 9;  // sums at a time, each in two registers
    Cross& cross;
    Tile<Lane, T, Q> tiles[TILES];
    Real squares[Q] = {}, norms[Q];
    Tally tally;
    int held = 0;

    explicit CrossAccumulator(Cross& cross) : cross(cross) {}

    // Takes the rows of a segment from `begin` up to `end`.
    void take(const Segment& segment, Whole begin, Whole end) {
        for (int first = 0; first < segment.longest(); first += T) {
            auto& tile = tiles[held];
            tile.load(segment, first);
            if constexpr (TREE) tile.keep(begin - first, end - first);
            tally.count(tile);
            for (int j = 0; j < Q; ++j) {
                Real square = 0;
#pragma unroll
                for (int t = 0; t < T; ++t) square += (WEIGHTED ? tile.w[t] * tile.x[t][j] : tile.x[t][j]) * tile.x[t][j];
                squares[j] += square;
            }
            if (++held == TILES) add_held(segment);
        }
    }

    void finish(const Segment& segment) {
        if (held) add_held(segment);
        Triangle& triangle = (Triangle&)cross.hi;
        const Real before[] = {triangle.nobs, triangle.log_weights, triangle.invalid, triangle.tiny};
        tally.store<Lane>(triangle, true);
        for (int k = 0; k < TALLIES; ++k) cross.hi[ENTRIES + k] += before[k];
    }

  private:
    void add_held(const Segment& segment) {
        Flag usual = true;
        for (int j = 0; j < Q; ++j) {
            usual &= squares[j] > TINY_VALUE * TINY_VALUE && isfinite(squares[j]);
            norms[j] = 2 * sqrt(squares[j]), squares[j] = 0;
        }
        for (int k = 0; !all(usual) && k < held; ++k) tally.inspect(tiles[k]);
        if constexpr (Q <= 12) {
            add_from<0>(segment);
        } else {
            // A panel of columns stays in the L1 cache while it is multiplied by all the columns before it.
            for (int first = 0, panels = ceil_div(Q, MOST); panels; --panels) {
                const int end = first + ceil_div(Q - first, panels);
                for (int i = 0; i < end; ++i) add_in_row<MOST>(i, max(i, first), end - max(i, first), segment);
                first = end;
            }
        }
        segment.prefetch(-1);
        held = 0;
    }

    // A row of a small Gram matrix has too few independent sums to fill the pipeline, so a group of entries may span
    // rows.
    template <int FIRST>
    __forceinline__ void add_from(const Segment& segment) {
        constexpr int WIDTH = ceil_div(ENTRIES - FIRST, ceil_div(ENTRIES - FIRST, MOST + 1));
        add_run<WIDTH>(FIRST, [](int k) __attribute__((always_inline)) { return row_of(FIRST + k); }, segment);
        if constexpr (FIRST + WIDTH < ENTRIES) add_from<FIRST + WIDTH>(segment);
    }

    template <int WIDTH>
    __forceinline__ void add_in_row(int i, int j, int width, const Segment& segment) {
        if constexpr (WIDTH > 1)
            if (width < WIDTH) return add_in_row<WIDTH - 1>(i, j, width, segment);
        add_run<WIDTH>(row_start(Q, i) + j, [&](int) { return i; }, segment);
    }

    static __forceinline__ int row_of(int place) {
        int i = 0;
#pragma clang loop unroll(full)
        for (int k = 1; k < Q; ++k) i += place >= row_start(Q, k) + k;
        return i;
    }

    // WIDTH entries of the packed triangle, from place `first` on. The kth is in row `left(k)`.
    template <int WIDTH, class Left>
    __forceinline__ void add_run(int first, Left left, const Segment& segment) {
        const auto right = [&](int k) __attribute__((always_inline)) { return first + k - row_start(Q, left(k)); };
        const auto offset = [&](int k) __attribute__((always_inline)) { return norms[left(k)] * norms[right(k)]; };
        OffsetSum sums[WIDTH];
#pragma clang loop unroll(full)
        for (int k = 0; k < WIDTH; ++k) sums[k].start(offset(k));
#pragma clang loop unroll(disable)
        for (int tile = 0; tile < held; ++tile) {
            segment.prefetch(1);
#pragma clang loop unroll_count(2)
            for (int t = 0; t < T; ++t) {
                const Real* row = tiles[tile].x[t];
#pragma clang loop unroll(full)
                for (int k = 0; k < WIDTH; ++k) {
                    const Pair weighed = WEIGHTED ? two_product(tiles[tile].w[t], row[left(k)]) : Pair(row[left(k)], 0);
                    sums[k].add_product(weighed.hi, row[right(k)]);
                    if constexpr (WEIGHTED) sums[k].add_small_product(weighed.lo, row[right(k)]);
                }
            }
        }
#pragma clang loop unroll(full)
        for (int k = 0; k < WIDTH; ++k) add_to_entry(cross, first + k, {__dsub_rn(sums[k].hi, offset(k)), sums[k].lo});
    }
};

// The sum of the tree nodes that lie inside each job's span. It is cached until the range of leaves changes.
struct InteriorSum {
    Cross sum;
    Index tree, first, stop;

    void find(const Address& nodes, const Split& split, long long length, long long levels, Cross& node) {
        if (all(nodes.starts == tree && split.first == first && split.stop == stop)) return;
        tree = nodes.starts, first = split.first, stop = split.stop;
        Lane::clear(sum);
        for_each_node(first, stop, length, levels, [&](Index place, Flag when) {
            Remote<Cross>{nodes + (place & when) * (8 * FIELDS_OF<Cross>)}.load(node);
            add_cross<Lane>(sum, node, when);
        });
    }
};

struct Workspace : CrossFit {
    InteriorSum interior;
};

// With a TREE of `levels` levels over `length` rows, a lane takes LEAF_ROWS consecutive windows in turn: those that end
// in one leaf have only two distinct interior sums.
extern "C" __global__ void __launch_bounds__(THREADS)
    sum_cross(const Rows rows, long long length, long long levels, Records<Cross> crosses, const Solution solution,
              const Settings settings) {
    constexpr int TURNS = TREE ? LEAF_ROWS : 1;
    const long long count = rows.count * rows.segments;
    Workspace& work = scratch<Lane, Workspace>(shared);
    work.interior.tree = 0;
    for (int turn = 0; turn < TURNS && blockIdx.x * PACK * TURNS + turn < count; ++turn) {
        const Index job = min((blockIdx.x * PACK + places()) * TURNS + turn, Index(count - 1));
        const Index item = FITS || TREE ? job : job / rows.segments, model = rows.model(item);
        CrossAccumulator accumulator(work.cross);
        if constexpr (TREE) {
            const Index begin = rows.place(rows.begin, model), end = rows.place(rows.end, model);
            const Split split = Split::of<LEAF_ROWS>(begin, end, levels > 0);
            work.interior.find(rows.batch.locate(rows.column, model), split, length, levels, work.cholesky.R);
            work.cross = work.interior.sum;
            // Each end is read as LEAF_ROWS rows and then masked, since a pack is fastest when its jobs have equal
            // lengths.
            const Flag has_leaves = split.first < split.stop;
            const Segment head(Source(rows, model, begin, has_leaves ? LEAF_ROWS : end - begin), shared);
            if (any(begin < split.head_end)) accumulator.take(head, 0, split.head_end - begin);
            const Segment tail(Source(rows, model, end - LEAF_ROWS, has_leaves & LEAF_ROWS), shared);
            if (any(split.tail_begin < end)) accumulator.take(tail, split.tail_begin - (end - LEAF_ROWS), LEAF_ROWS);
            accumulator.finish(tail);
        } else {
            const Segment segment = Segment::of(rows, item, job - item * rows.segments, shared);
            Lane::clear(work.cross);
            accumulator.take(segment, 0, 0);
            accumulator.finish(segment);
        }
        if constexpr (FITS) work.fit<Lane>(solution, model, settings, TREE, true);
        else Lane::copy(crosses[job], work.cross);
    }
}
