// Rotates the rows of sqrt(lambda) D, where D takes differences of order ORDER, into a series' banded R factor, column
// by column. Adding lambda D'D to B'WB instead would round the data away when lambda is large.
//
// With DERIVATIVES, the data's weights are dual numbers, scaled by t. The derivatives with respect to log t of the log
// determinant and of the penalised rss are the edf and the rss. With SOLVE, the penalised R factor is stored, and back
// substitution gives the coefficients.
#include "common/operand.cuh"
#include "pspline/band_givens.cuh"

template <bool> struct NumberType { using Number = Real; };
template <> struct NumberType<true> { using Number = Dual; };
using Number = NumberType<DERIVATIVES>::Number;
constexpr int SIZE = WIDTH > ORDER ? WIDTH : ORDER + 1;

struct BandedR {
    Batch batch;
    Operand rows, tally;
    long long k, count, trials;
};

// Entry m of a row of D: (-1)^m times the binomial coefficient.
__device__ constexpr double difference(int order, int m) {
    return m < 0 || m > order ? 0 : order ? difference(order - 1, m) - difference(order - 1, m - 1) : 1;
}

template <int M = 0>
__device__ inline void fill_difference(Number (&x)[SIZE]) {
    constexpr double ENTRY = difference(ORDER, M);
    x[M] = Real(ENTRY);
    if constexpr (M + 1 < SIZE) fill_difference<M + 1>(x);
}

__device__ inline Real data_weight(Real d, Real) { return d; }
__device__ inline Dual data_weight(Real d, Dual) { return {d, d}; }

// A product of positive numbers that cannot overflow, with one logarithm at the end.
struct LogProduct {
    Real fraction = 1;
    Index exponent = 0;
    __device__ void times(Real factor) {
        fraction *= factor;
        exponent += take_exponent(fraction);
    }
    __device__ Real logarithm() const { return log(fraction) + real(exponent) * 0.6931471805599453; }
};

// Without a penalty, small pivots can magnify rounding until a dependent column seems independent. As LINPACK's
// condition estimator does, this solves U't = +-(column norms), with the signs that maximise |t|.
struct ConditionEstimate {
    Real squares[SIZE + 1] = {}, partial_sums[SIZE + 1] = {}, t = 0;

    // Takes the next row of the data's R factor, and returns the pivot below which its column is aliased.
    __device__ Real needed(Real weight, const Number (&data)[SIZE]) {
#pragma unroll
        for (int m = 0; m < SIZE; ++m) squares[m] = squares[m + 1] + weight * value_of(data[m]) * value_of(data[m]);
        t = -copysign(sqrt(squares[0]) + fabs(partial_sums[0]), partial_sums[0]);
        return ALIASED * t * t;
    }

    __device__ void advance(Flag kept, const Number (&u)[SIZE]) {
#pragma unroll
        for (int m = 0; m + 1 < SIZE; ++m) partial_sums[m] = partial_sums[m + 1] + (kept ? t * value_of(u[m]) : 0);
    }
};

// Back substitution, U coef = z. `factor` is (k, SIZE + 1, count).
__device__ inline void substitute(const Doubles& factor, long long k, long long count, const Doubles& coef) {
    Real later[SIZE] = {};
#pragma unroll 4
    for (long long j = k - 1; j >= 0; --j) {
        const long long row = j * (SIZE + 1) * count;
        Real value = factor.get(row + SIZE * count);
#pragma unroll
        for (int m = SIZE - 1; m > 0; --m) value -= factor.get(row + m * count) * later[m - 1], later[m] = later[m - 1];
        coef.put(j * count, later[0] = value);
    }
}

// A thread takes one lambda of one series. Consecutive warps take the trials of the same series, whose R factors so
// stay in cache. `lams` is (trials, count), `out` (3 or 5, trials, count) and `coef` (k, count).
extern "C" __global__ void __launch_bounds__(THREADS, DERIVATIVES || SOLVE || SIZE > 4 ? 2 : 5)
    add_penalty(const __grid_constant__ BandedR banded_r, const double* lams, double* out, double* factors,
               double* coefs) {
    using Warp = Team<1, WARP / PACK>;
    const long long warp = Warp::in_grid(blockIdx.x), count = banded_r.count, k = banded_r.k;
    const long long size = banded_r.trials * count;
    Index series = warp / banded_r.trials * WARP + Warp::lane() + places();
    if (all(series >= count)) return;
    set(series >= count, series, count - 1);
    const Index job = warp % banded_r.trials * count + series;
    const Doubles results(out, job), factor(factors, series), coef(coefs, series);
    const Real lam = read<double>(address(lams, 8 * job));
    if (all(isnan(lam))) {
        for (int field = 0; field < (DERIVATIVES ? 5 : 3); ++field) results.put(field * size, lam);
        if constexpr (SOLVE) {
            for (long long j = 0; j < k; ++j) coef.put(j * count, lam);
            for (long long j = 0; j < k * (SIZE + 1); ++j) factor.put(j * count, lam);
        }
        return;
    }
    const auto unless_idle = [&](Real value) { return PACK > 1 && isnan(lam) ? lam : value; };
    const Address tally = banded_r.batch.locate(banded_r.tally, series);
    const Real least_pivot = ALIASED * read<double>(tally + WEIGHT * banded_r.tally.row);
    Address row = banded_r.batch.locate(banded_r.rows, series);

    ActiveRows<Number, SIZE> active(DERIVATIVES ? EMPTY + EMPTY_SHARE / ALIASED * least_pivot : EMPTY);
    LogProduct determinant;
    ConditionEstimate condition;
    // The search never tries so small a lambda, so REML's kernel saves the estimate's registers.
    const Flag unpenalised = (DERIVATIVES || SOLVE) && lam <= least_pivot;
    Real edf = 0;
    Whole rank = 0;
    for (int j = 0; j < k; ++j, row = row + banded_r.rows.row) {
        Number data[SIZE], penalty[SIZE];
#pragma unroll
        for (int m = 0; m < SIZE; ++m)
            data[m] = m == 0 ? 1 : m < WIDTH ? read<double>(row + m * banded_r.rows.column) : 0;
        const Number weight = data_weight(read<double>(row), Number());
        const Number z = read<double>(row + WIDTH * banded_r.rows.column);
        Real needed = least_pivot;
        if (any(unpenalised)) set(unpenalised, needed, fmax(least_pivot, condition.needed(value_of(weight), data)));
        fill_difference(penalty);
        // The last active column is still zero, so the narrower row goes first and skips it.
        constexpr int SHORT = SIZE > 1 && WIDTH != ORDER + 1 ? SIZE - 1 : SIZE;
        if constexpr (WIDTH < SIZE) active.insert<SHORT>(weight, data, z);
        if (j + ORDER < k) active.insert<WIDTH < SIZE ? SIZE : SHORT>(lam, penalty, Real(0));
        if constexpr (WIDTH == SIZE) active.insert<SIZE>(weight, data, z);

        const Number pivot = active.d[0], response = active.z[0];
        const Flag kept = value_of(pivot) > needed;
        Number rest[SIZE];
#pragma unroll
        for (int m = 1; m < SIZE; ++m) rest[m - 1] = active.u[0][m];
        if constexpr (SOLVE) {
            const auto put = [&](int m, Number value) {
                factor.put((j * (SIZE + 1ll) + m) * count, unless_idle(kept ? value_of(value) : 0));
            };
            put(0, pivot), put(SIZE, response);
#pragma unroll
            for (int m = 1; m < SIZE; ++m) put(m, rest[m - 1]);
        }
        if (any(unpenalised)) condition.advance(kept, rest);
        active.shift();
        only_for(kept, determinant, [&] { determinant.times(value_of(pivot)); });
        set(kept, rank, rank + 1);
        if constexpr (DERIVATIVES) only_for(kept, edf, [&] { edf += Divisor<Number>(pivot).log_derivative; });
        // If the column is aliased, rotate the rest of its row into the later rows.
        only_for(!kept && (PACK == 1 || !isnan(lam)), active, [&] { active.insert<SIZE - 1>(pivot, rest, response); });
    }
    const Real unexplained = read<double>(tally + RSS * banded_r.tally.row);
    const auto put = [&](int field, Real value) { results.put(field * size, unless_idle(value)); };
    put(0, determinant.logarithm()), put(1, unexplained + value_of(active.squares)), put(2, real(rank));
    if constexpr (DERIVATIVES) put(3, edf), put(4, unexplained + derivative_of(active.squares));
    if constexpr (SOLVE) substitute(factor, k, count, coef);
}
