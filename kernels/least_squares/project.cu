// The products X'Wv and v'Wv of many vectors v with one design, in two doubles, from one read of each vector.
//
// `rows.column` locates the vectors. `basis` holds the OTHERS shared columns in tiles of HEIGHT rows, as
// (tiles, STRIDE, HEIGHT) with zeros for padding, and `norms` their weighted norms on each tile, as (tiles, STRIDE).
// By Cauchy-Schwarz, the norms of two columns bound every partial sum of a tile, so its sums can be OffsetSums.
#include "least_squares/source.cuh"
#include "least_squares/projection.cuh"

constexpr int T = PROJECT_ROWS, LANES = ProjectTeam::SIZE, HEIGHT = T * LANES;
constexpr int OTHERS = Q - 1, STRIDE = ceil_div(OTHERS, PANEL) * PANEL;
// A panel is as many columns as have room for their sums in registers. The CPU takes several for each read of a tile.
constexpr int SWEEP = !ON_HOST ? PANEL : STRIDE < 16 * PANEL ? STRIDE : 16 * PANEL;

// SMALL vectors are unweighted bytes, whose squares add up exactly in one double. For them, each entry of `basis` is a
// head and a tail, and the heads are so short that a tile's products with them add up exactly too. That halves the work.
constexpr int WORDS = SMALL ? 2 : 1;

__device__ __forceinline__ void add_tile(TwoDoubleSum& total, const OffsetSum& sum, Real offset) {
    total.add(__dsub_rn(sum.hi, offset));
    total.lo += sum.lo;
}

// One lane's running sums of a vector v with itself, and with SWEEP of the shared columns.
struct PanelSums {
    TwoDoubleSum products[SWEEP], square;
    Real gaps, magnitude;

    // Adds the lane's rows of a tile, which has `length` rows in all. `value` is v there, and zero after it.
    __device__ OUT_OF_LINE_ON_HOST void add(Real (&value)[T], int length, const double* __restrict__ weights, double missing,
                                            const double* __restrict__ columns, const double* __restrict__ norms,
                                            int width, const Address& tile, long long step) {
        const int depth = ON_HOST ? length + length % 2 : T;
        Real weighted[WEIGHTED ? T : 1], weighted_low[WEIGHTED ? T : 1], squares[2] = {}, sizes[2] = {}, absent = 0;
#pragma unroll
        for (long long t = 0; t < depth; t += 2) {
#pragma unroll ROWS_AT_ONCE
            for (int k = 0; k < 2; ++k) {
                // A row of weight 0 counts as zero, and so does a missing value if those are omitted.
                const long long i = (t + k) * LANES + ProjectTeam::lane();
                const double w = !MASKED && !HAS_MISSING ? 1 : i >= length ? 0 : MASKED ? weights[i] : 1;
                Real v = w == 0 ? Real(0.0) : value[t + k];
                const Flag is_gap = w != 0 && ((HAS_MISSING && v == missing) || (sizeof(ColumnType) >= 4 && isnan(v)));
                if constexpr (OMIT) set(is_gap, absent, absent + 1);
                if constexpr (OMIT || HAS_MISSING) set(is_gap, v, OMIT ? 0 : not_a_number());
                if constexpr (MASKED || HAS_MISSING) value[t + k] = v;
                const Pair product = WEIGHTED ? two_product(w, v) : Pair{v, 0};
                if constexpr (WEIGHTED) weighted[t + k] = product.hi, weighted_low[t + k] = product.lo;
                squares[k] += product.hi * v;
                if constexpr (!SMALL) sizes[k] += fabs(v);
            }
        }
        const Real rough = squares[0] + squares[1], bound = 4 * sqrt(rough);
        gaps += absent, magnitude += SMALL ? rough : sizes[0] + sizes[1];

        // The first panel also has v itself.
        const auto add_panel = [&](const int first, const bool leads) __attribute__((always_inline)) {
            OffsetSum sums[PANEL], own;
            const auto offset = [&](int j) { return SMALL ? Real(0.0) : __dmul_rn(bound, norms[first + j]); };
            own.start(4 * rough);
#pragma unroll PANEL
            for (int j = 0; j < PANEL; ++j) sums[j].start(offset(j));
#pragma unroll ROWS_AT_ONCE
            for (long long t = 0; t < depth; ++t) {
                const auto add_product = [&](OffsetSum& sum, Real other) {
                    sum.add_product(other, WEIGHTED ? weighted[t] : value[t]);
                    if constexpr (WEIGHTED) sum.add_small_product(other, weighted_low[t]);
                };
                if (leads && !SMALL) add_product(own, value[t]);
                if (leads && sizeof(ColumnType) > 1) prefetch_next_pack(tile, step, t);
#pragma unroll PANEL
                for (int j = 0; j < PANEL; ++j) {
                    const double* entry = columns + ((first + j) * HEIGHT + t * LANES + ProjectTeam::lane()) * WORDS;
                    if constexpr (!SMALL) add_product(sums[j], *entry);
                    else sums[j].hi = fma(entry[0], value[t], sums[j].hi), sums[j].add_small_product(entry[1], value[t]);
                }
            }
#pragma unroll PANEL
            for (int j = 0; j < PANEL; ++j) add_tile(products[first + j], sums[j], offset(j));
            if (leads && SMALL) square.hi += rough;
            else if (leads) add_tile(square, own, 4 * rough);
        };
        add_panel(0, true);
        for (int first = PANEL; SWEEP > PANEL && first < width; first += PANEL) add_panel(first, false);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    project(const __grid_constant__ Rows rows, const double* __restrict__ basis, const double* __restrict__ norms,
            const double* __restrict__ weights, Records<ProjectionInTwo> projections) {
    // Neighbouring jobs take the same segment of different vectors, and so share the basis in the cache.
    const long long padded = (rows.count + WARP - 1) / WARP * WARP;
    const long long leader = ProjectTeam::in_grid(blockIdx.x) * PACK, segment = min(leader / padded, rows.segments - 1);
    const Index place = leader - segment * padded + places(), item = min(place, Index(rows.count - 1));
    const bool stores = any(place < rows.count) && ProjectTeam::lane() == 0;
    const long long begin = segment * rows.segment_rows, end = min(begin + rows.segment_rows, rows.n);
    const long long tiles = (rows.segment_rows + HEIGHT - 1) / HEIGHT;
    const Source source(rows, rows.model(item), 0, 0);
    auto&& result = output(projections[item * rows.segments + segment]);
    const auto store = [&](int j, TwoDoubleSum& sum) {
        const Pair total = sum.total<1, LANES>(0);
        if (stores && j < Q) result.parts[0].products[j] = total.hi, result.parts[1].products[j] = total.lo;
    };

#pragma unroll 1
    for (int panel = 0; panel < STRIDE; panel += SWEEP) {
        PanelSums sums = {};
#pragma unroll 1
        for (long long first = begin, tile = segment * tiles; first < end; first += HEIGHT, ++tile) {
            const int length = int(min(end - first, (long long)HEIGHT));
            const long long step = rows.column.row;
            Real value[T];
            const Address from = source.column + first * step;
            read_turns<ProjectTeam, ColumnType>(value, from, step, length);
            const int ahead = int(min(end - first - HEIGHT, (long long)HEIGHT));
            prefetch<ProjectTeam, ColumnType>(from + HEIGHT * step, step, ahead);
            const long long place = tile * STRIDE + panel;
            sums.add(value, length, MASKED ? weights + first : nullptr, rows.missing, basis + place * HEIGHT * WORDS,
                     norms + place, min(SWEEP, STRIDE - panel), from, step);
        }
#pragma unroll
        for (int j = 0; j < SWEEP; ++j) store(panel + j + (panel + j >= OWN), sums.products[j]);
        store(OWN, sums.square);
        const Real gaps = ProjectTeam::sum(sums.gaps), magnitude = ProjectTeam::sum(sums.magnitude);
        if (!stores) continue;
        result.parts[0].gaps = gaps, result.parts[0].magnitude = magnitude;
        result.parts[1].gaps = result.parts[1].magnitude = 0;
    }
}
