// The Gram matrix of [X | y | 1] for each segment, in two doubles, from one read of its rows. For the CPU only. If
// FITS, a segment is a whole model, which is then fitted from the matrix; otherwise the matrix is stored.
//
// Unlike Householder QR, the sums wait for no square root or division, and refinement needs no second read.
#include "least_squares/rows.cuh"
#include "least_squares/from_cross.cuh"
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

    void take(const Segment& segment) {
        for (int first = 0; first < segment.longest(); first += T) {
            auto& tile = tiles[held];
            tile.load(segment, first);
            tally.count(tile);
            for (int j = 0; j < Q; ++j) {
                Real square = 0;
#pragma unroll
                for (int t = 0; t < T; ++t) square += (WEIGHTED ? tile.w[t] * tile.x[t][j] : tile.x[t][j]) * tile.x[t][j];
                squares[j] += square;
            }
            if (++held == TILES) add_held(segment);
        }
        if (held) add_held(segment);
        tally.store<Lane>((Triangle&)cross.hi, true);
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
        constexpr int WIDTH = ceil_div(ENTRIES - FIRST, ceil_div(ENTRIES - FIRST, PACK < 8 ? MOST : MOST + 1));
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

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_cross(const Rows rows, Records<Cross> crosses, const Solution solution, const Settings settings) {
    CrossFit& work = scratch<Lane, CrossFit>(shared);
    const Index job = Job<Lane>(blockIdx.x, rows.count * rows.segments).index, item = FITS ? job : job / rows.segments;
    const Segment segment = Segment::of(rows, item, job - item * rows.segments, shared);
    Lane::clear(work.cross);
    CrossAccumulator(work.cross).take(segment);
    if constexpr (FITS) work.fit<Lane>(solution, segment.model, settings, false, true);
    else Lane::copy(crosses[job], work.cross);
}
