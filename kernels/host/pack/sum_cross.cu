// The cross products of each segment, in two doubles from one read of its rows. If FITS, a segment is a whole model,
// which is then fitted from them; if not, they are stored.
//
// They take the arithmetic of a fold, but none of it waits for a root or a quotient, and no second read is needed.
// With a TREE, which `rows.column` locates, a model reads only the rows at the ends of its span.
#include "rows.cuh"
#include "from_cross.cuh"
#include "tree.cuh"
#include "scratch.cuh"

using Lane = Team<1, 1>;

// Holds up to TILES tiles of rows, and then adds their products to a Cross. The sums of so few rows can share an
// offset, which makes them cheap, and lose no more than 2^-102 of the two columns' norms.
struct Summer {
    static constexpr int T = 8, TILES = 4;
    static constexpr int MOST = PACK < 8 ? 5 : 9;  // sums at a time, each in two registers
    Cross& cross;
    Tile<Lane, T, Q> tiles[TILES];
    Real squares[Q] = {}, norms[Q];
    Tally tally;
    int held = 0;

    explicit Summer(Cross& cross) : cross(cross) {}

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
        for (int i = 0; i < Q; ++i) {
            for (int j = i, runs = ceil_div(Q - i, MOST); runs; --runs) {
                const int width = ceil_div(Q - j, runs);
                add_run<min(MOST, Q)>(i, j, width, segment);
                j += width;
            }
        }
        held = 0;
    }

    // The products of column i with `width` columns from j on.
    template <int WIDTH>
    __forceinline__ void add_run(int i, int j, int width, const Segment& segment) {
        if constexpr (WIDTH > 1)
            if (width < WIDTH) return add_run<WIDTH - 1>(i, j, width, segment);
        OffsetSum sums[WIDTH];
#pragma clang loop unroll(full)
        for (int k = 0; k < WIDTH; ++k) sums[k].start(norms[i] * norms[j + k]);
        for (int tile = 0; tile < held; ++tile) {
            if (j == i) segment.prefetch(1);
#pragma clang loop unroll(disable)
            for (int t = 0; t < T; ++t) {
                const Real* row = tiles[tile].x[t];
                const Pair left = WEIGHTED ? two_product(tiles[tile].w[t], row[i]) : Pair(row[i], 0);
#pragma clang loop unroll(full)
                for (int k = 0; k < WIDTH; ++k) {
                    sums[k].add_product(left.hi, row[j + k]);
                    if constexpr (WEIGHTED) sums[k].add_small_product(left.lo, row[j + k]);
                }
            }
        }
#pragma clang loop unroll(full)
        for (int k = 0; k < WIDTH; ++k)
            add_to_entry(cross, row_start(Q, i) + j + k, {__dsub_rn(sums[k].hi, __dmul_rn(norms[i], norms[j + k])), sums[k].lo});
    }
};

// With a TREE, there are so many `levels` over `length` rows.
extern "C" __global__ void __launch_bounds__(THREADS)
    sum_cross(const Rows rows, long long length, long long levels, Records<Cross> crosses, const Solution solution,
              const Settings settings) {
    const Job<Lane> job(blockIdx.x, rows.count * rows.segments);
    CrossFit& work = scratch<Lane, CrossFit>(shared);
    Lane::clear(work.cross);
    Summer summer(work.cross);
    const Index item = FITS || TREE ? job.index : job.index / rows.segments, model = rows.model(item);
    if constexpr (TREE) {
        const Index begin = rows.place(rows.begin, model), end = rows.place(rows.end, model);
        const Split split = Split::of<LEAF_ROWS>(begin, end, levels > 0);
        const Address nodes = rows.batch.locate(rows.column, model);
        for_each_node(split.first, split.stop, length, levels, [&](Index node, Flag when) {
            const Index place = when ? node : greatest_of(node & when);
            Remote<Cross>{nodes + place * (8 * FIELDS_OF<Cross>)}.load(work.cholesky.R);
            add_cross<Lane>(work.cross, work.cholesky.R, when);
        });
        // Both ends are read as a leaf's length of rows, of which some are kept, since rows that all jobs have are quick.
        const Flag has_leaves = split.first < split.stop;
        const Segment head(Source(rows, model, begin, has_leaves ? LEAF_ROWS : end - begin), shared);
        summer.take(head, 0, split.head_end - begin);
        const Segment tail(Source(rows, model, end - LEAF_ROWS, has_leaves & LEAF_ROWS), shared);
        if (any(split.tail_begin < end)) summer.take(tail, split.tail_begin - (end - LEAF_ROWS), LEAF_ROWS);
        summer.finish(tail);
    } else {
        const Segment segment = Segment::of(rows, item, job.index - item * rows.segments, shared);
        summer.take(segment, 0, 0);
        summer.finish(segment);
    }
    if constexpr (FITS) work.fit<Lane>(solution, model, settings, TREE, true);
    else Lane::copy(crosses[job.index], work.cross);
}
