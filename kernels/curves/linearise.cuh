// One pass over a segment's rows: evaluates the model with its derivatives, and reflects the Jacobian's rows into R.
#include "curves/search.cuh"

constexpr int ROWS_TERMS = P <= 12 ? PAIRS + Q : 1;  // how far the loops over a row's terms are unrolled, on the CPU too

__device__ __forceinline__ RowInputs inputs_of(const Segment& segment, int i) {
    RowInputs row;
#pragma unroll
    for (int k = 0; k < STORED_COLUMNS; ++k) ((Real*)&row)[k] = segment.entry(i, k);
    row.y = segment.response(i), row.prior = segment.weight(i);
    return row;
}

__device__ __forceinline__ Flag row_counts(const RowInputs& row) {
    Flag counts = row.prior != 0;
#pragma unroll
    for (int k = 0; OMIT && k < FIELDS_OF<RowInputs>; ++k) counts &= !isnan(((const Real*)&row)[k]);
    return counts;
}

// The sums that do not depend on the parameters. The whole team calls, and may read them after it synchronises.
template <class Team>
__device__ __forceinline__ void sum_data(const Segment& segment, Data& sums) {
    Data data = {};
    for (int i = Team::row(), end = greatest_of(segment.length); i < end; i += Team::ROWS) {
        segment.stage(i);
        const RowInputs row = inputs_of(segment, i);
        const Flag counts = i < segment.length && row_counts(row);
        Flag x_is_finite = true;
#pragma unroll
        for (int k = 0; k < STORED_COLUMNS; ++k) x_is_finite &= isfinite(((const Real*)&row)[k]);
        const Data own = data_row(row.y, row.prior, one_if(x_is_finite));
#pragma unroll
        for (int k = 0; k < FIELDS_OF<Data>; ++k) ((Real*)&data)[k] += counts ? ((const Real*)&own)[k] : 0;
    }
#pragma unroll
    for (int k = 0; k < FIELDS_OF<Data>; ++k) {
        const Real total = Team::sum(((Real*)&data)[k]);
        if (Team::lane() == 0) ((Real*)&sums)[k] = total;
    }
}

// TileQR's reflections for the CPU, of any number of rows: one loop over them applies a reflection, and sums the products
// that form the next. The two right-hand sides get no diagonal.
template <int T>
__device__ OUT_OF_LINE_ON_HOST void reflect_rows(Real* __restrict__ R, Real (&__restrict__ a)[T][Q], int count) {
    Real dot[Q] = {};
    for (int t = 0; t < count; ++t) {
#pragma unroll ROWS_TERMS
        for (int j = 0; j < Q; ++j) dot[j] += a[t][0] * a[t][j];
    }
#pragma unroll ROWS_TERMS
    for (int k = 0; k < P; ++k) {
        Real *row = R + row_start(Q, k), s[Q];
        const Reflection h(dot[k], row[k]);
        row[k] = h.beta;
#pragma unroll ROWS_TERMS
        for (int j = k + 1; j < Q; ++j) s[j] = (h.head * row[j] + dot[j]) * h.scale, row[j] += s[j] * h.head, dot[j] = 0;
#pragma nounroll
        for (int t = 0; t < count && k + 1 < P; ++t) {
            const Real v = a[t][k], next = a[t][k + 1] + s[k + 1] * v;
#pragma unroll ROWS_TERMS
            for (int j = k + 1; j < Q; ++j) a[t][j] += s[j] * v, dot[j] += next * a[t][j];
        }
    }
}

// The whole team calls, and may read `sums` on return, all but its `data`. WHOLE says that a segment is a whole model.
template <class Team, bool WHOLE>
__device__ __forceinline__ void linearise_rows(const Segment& segment, const Search& search, const Numbers& numbers,
                                               Linear& sums, Common& common) {
    constexpr int T = TILE_ROWS;
    constexpr bool ALL_COUNT = WHOLE && !(WEIGHTED || OMIT || RAGGED);
    if (Team::lane() == 0) common = same_in_every_row(*(const Point*)search.point, *(const Point*)search.base, numbers);
    TileQR<Team, T> qr(sums.triangle);
    Real totals[PAIRS + 2] = {};  // the curvature, the deviance and `fitted`
    for (int first = 0, end = segment.longest(); first < end; first += T * Team::ROWS) {
        segment.stage(first);
        Real a[T][Q];
        const auto place = [&](int t) { return first + t * Team::ROWS + Team::row(); };
        const auto row = [&](int t) __attribute__((always_inline)) { return inputs_of(segment, place(t)); };
        const auto take = [&](int t, const RowTerms& own) __attribute__((always_inline)) {
            const Flag counts = ALL_COUNT ? Flag(Real(0) == 0) : place(t) < segment.length && row_counts(row(t));
            const Real* terms = (const Real*)&own;
#pragma unroll
            for (int j = 0; j < Q; ++j) a[t][j] = counts ? terms[j] : 0;
#pragma unroll ROWS_TERMS
            for (int k = 0; k < PAIRS + 2; ++k) set(counts, totals[k], totals[k] + terms[Q + k]);
        };
        const int count = ON_HOST ? min(T, int(greatest_of(segment.length)) - first) : T;
        if constexpr (ON_HOST) {
            tile_terms(row, count, common, take);
        } else {
#pragma unroll
            for (int t = 0; t < T; ++t) {
#pragma unroll
                for (int j = 0; j < Q; ++j) a[t][j] = 0;
                if (any(place(t) < segment.length)) take(t, row_terms(row(t), common));
            }
        }
        // The slope in a fixed parameter may not be finite.
#pragma unroll
        for (int j = 0; j < P; ++j) {
            const Flag is_fixed = search.lower[j] == search.upper[j];
#pragma unroll
            for (int t = 0; t < count && any(is_fixed); ++t) set(is_fixed, a[t][j], 0);
        }
        if constexpr (ON_HOST) reflect_rows(sums.triangle.entries, a, count);
        else qr.take(a, 0, [] {});
    }
#pragma unroll
    for (int k = 0; k < PAIRS + 2; ++k) {
        const Real total = Team::sum(totals[k]);
        if (Team::lane() == 0) (k < PAIRS ? sums.curvature[k] : k == PAIRS ? sums.deviance : sums.fitted) = total;
    }
    Team::sync();
}
