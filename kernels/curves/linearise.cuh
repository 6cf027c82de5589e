// One pass over a segment's rows: evaluates the model with its derivatives, and reflects the Jacobian's rows into R.
#include "curves/search.cuh"

// The model's numbers, which come from its surroundings.
struct Numbers { double at[NUMBERS + 1]; };

// The whole team calls, and may read `sums` on return. Its `data` are summed only in a search's first pass.
template <class Team>
__device__ __forceinline__ void linearise_rows(const Segment& segment, const Search& search, const Numbers& numbers,
                                               Linear& sums, Real (&common)[COMMON]) {
    constexpr int T = TILE_ROWS;
    if (Team::lane() == 0) same_in_every_row(search.point, numbers.at, common);
    TileQR<Team, T> qr(sums.triangle);
    const bool is_first = any(search.progress.passes == 0);
    Real curvature[PAIRS] = {}, deviance = 0, fitted = 0;
    Data data = {};
    Real moved[P];
#pragma unroll UNROLLED
    for (int j = 0; j < P; ++j) moved[j] = search.point[j] - search.base[j];
    for (int first = 0, end = segment.longest(); first < end; first += T * Team::ROWS) {
        segment.stage(first);
        Real a[T][Q];
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = first + t * Team::ROWS + Team::row();
#pragma unroll UNROLLED
            for (int j = 0; j < Q; ++j) a[t][j] = 0;
            if (!any(i < segment.length)) continue;
            const Real y = segment.response(i), prior = segment.weight(i);
            Real x[STORED_COLUMNS];
            Flag missing = y != y || prior != prior, x_is_finite = true;
#pragma unroll
            for (int k = 0; k < STORED_COLUMNS; ++k)
                x[k] = segment.entry(i, k), missing |= x[k] != x[k], x_is_finite &= isfinite(x[k]);
            const Flag counts = i < segment.length && prior != 0 && !(OMIT && missing);
            if (is_first) {
                const Data own = data_row(y, prior, one_if(x_is_finite));
#pragma unroll
                for (int k = 0; k < FIELDS_OF<Data>; ++k) ((Real*)&data)[k] += counts ? ((const Real*)&own)[k] : 0;
            }
            Real f[1 + P + PAIRS];  // the curve, its gradient and its Hessian
            curve_at(x, common, f);
            const CurveRow row = curve_row(y, f[0], prior);
#pragma unroll UNROLLED
            for (int j = 0; j < P; ++j) a[t][j] = counts && search.lower[j] != search.upper[j] ? row.root * f[1 + j] : 0;
            const Real bend = second_derivative_along(moved, f);
            a[t][P] = counts ? row.residual : 0, a[t][P + 1] = counts && isfinite(bend) ? row.root * bend : 0;
            set(counts, deviance, deviance + row.deviance);
            set(counts, fitted, fitted + (row.root * f[0]) * (row.root * f[0]));
            add_curvature(counts, row.score, row.excess, f, curvature);
        }
        qr.take(a, 0, [] {});
    }
    qr.finish();
    const auto store = [](Real& to, Real own) {
        const Real total = Team::sum(own);
        if (Team::lane() == 0) to = total;
    };
#pragma unroll
    for (int k = 0; k < PAIRS; ++k) store(sums.curvature[k], curvature[k]);
#pragma unroll
    for (int k = 0; k < FIELDS_OF<Data>; ++k) store(((Real*)&sums.data)[k], ((Real*)&data)[k]);
    store(sums.deviance, deviance), store(sums.fitted, fitted);
    Team::sync();
}
