// The products X'Wv and v'Wv of many vectors v with one design, in two doubles, from one read of each vector.
//
// `rows.column` locates the vectors. `basis` holds the OTHERS shared columns in tiles of HEIGHT rows, as
// (tiles, STRIDE, HEIGHT) with zeros for padding, and `norms` their weighted norms on each tile, as (tiles, STRIDE).
// By Cauchy-Schwarz, the norms of two columns bound every partial sum of a tile, so its sums can be OffsetSums.
#include "least_squares/source.cuh"
#include "least_squares/projection.cuh"

constexpr int T = PROJECT_ROWS, LANES = ProjectTeam::SIZE, HEIGHT = T * LANES;
constexpr int OTHERS = Q - 1, STRIDE = ceil_div(OTHERS, PANEL) * PANEL;

// One lane's rows of a tile of v. A row of weight 0 holds 0, and so does a missing value if those are omitted.
struct VectorTile {
    Real value[T], weighted[T], weighted_low[WEIGHTED ? T : 1];
    Real square = 0, gaps = 0, magnitude = 0;

    __device__ __forceinline__ VectorTile(const Source& source, const double* weights, long long first, int length) {
        const long long step = source.rows.column.row;
        read_turns<ProjectTeam, ColumnType>(value, source.column + first * step, step, length);
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = t * LANES + ProjectTeam::lane();
            const double w = !MASKED ? 1 : i < length ? weights[first + i] : 0;
            if (HAS_MISSING && i < length) value[t] = source.unless_missing(value[t]);
            if constexpr (MASKED) value[t] = w == 0 ? Real(0.0) : value[t];
            if constexpr (OMIT) gaps += one_if(isnan(value[t])), set(isnan(value[t]), value[t], 0);
            const Pair product = WEIGHTED ? two_product(w, value[t]) : Pair{value[t], 0};
            weighted[t] = product.hi;
            if constexpr (WEIGHTED) weighted_low[t] = product.lo;
            square += weighted[t] * value[t], magnitude += fabs(value[t]);
        }
    }

    __device__ __forceinline__ void add_product(OffsetSum& sum, int t, Real other) const {
        sum.add_product(other, weighted[t]);
        if constexpr (WEIGHTED) sum.add_small_product(other, weighted_low[t]);
    }
};

__device__ __forceinline__ void add_tile(TwoDoubleSum& total, const OffsetSum& sum, Real offset) {
    total.add(__dsub_rn(sum.hi, offset));
    total.lo += sum.lo;
}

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

    // A panel is as many columns as have room for their sums in registers.
#pragma unroll 1
    for (int panel = 0; panel < STRIDE; panel += PANEL) {
        TwoDoubleSum totals[PANEL] = {}, own = {0, 0};
        Real gaps = 0, magnitude = 0;
#pragma unroll 1
        for (long long first = begin, tile = segment * tiles; first < end; first += HEIGHT, ++tile) {
            const int length = int(min(end - first, (long long)HEIGHT)), depth = ON_HOST ? length : T;
            const VectorTile v(source, weights, first, length);
            const int ahead = int(min(end - first - HEIGHT, (long long)HEIGHT));
            prefetch<ProjectTeam, ColumnType>(source.column + (first + HEIGHT) * rows.column.row, rows.column.row, ahead);
            const Real bound = 4 * sqrt(v.square);
            const double* columns = basis + (tile * STRIDE + panel) * HEIGHT + ProjectTeam::lane();
            const double* bounds = norms + tile * STRIDE + panel;

            OffsetSum sums[PANEL], square;
            square.start(4 * v.square);
#pragma unroll PANEL
            for (int j = 0; j < PANEL; ++j) sums[j].start(__dmul_rn(bound, bounds[j]));
#pragma unroll ROWS_AT_ONCE
            for (int t = 0; t < depth; ++t) {
                v.add_product(square, t, v.value[t]);
#pragma unroll PANEL
                for (int j = 0; j < PANEL; ++j) v.add_product(sums[j], t, columns[j * HEIGHT + t * LANES]);
            }
#pragma unroll PANEL
            for (int j = 0; j < PANEL; ++j) add_tile(totals[j], sums[j], __dmul_rn(bound, bounds[j]));
            add_tile(own, square, 4 * v.square);
            gaps += v.gaps, magnitude += v.magnitude;
        }
#pragma unroll
        for (int j = 0; j < PANEL; ++j) store(panel + j + (panel + j >= OWN), totals[j]);
        store(OWN, own);
        gaps = ProjectTeam::sum(gaps), magnitude = ProjectTeam::sum(magnitude);
        if (!stores) continue;
        result.parts[0].gaps = gaps, result.parts[0].magnitude = magnitude;
        result.parts[1].gaps = result.parts[1].magnitude = 0;
    }
}
