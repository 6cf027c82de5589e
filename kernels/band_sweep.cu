// Rotates the rows of sqrt(lambda) D into a series' triangle, column by column. Adding lambda D'D to B'WB instead
// would round the data away when lambda is large.
//
// With RATES, the weights of the data carry a derivative, and those of the determinant and the sum of squares
// are the edf and the rss. With SOLVE, the factor is stored and the coefficients follow.
#include "operand.cuh"
#include "band_window.cuh"

template <bool> struct Carrying { using Number = double; };
template <> struct Carrying<true> { using Number = Dual; };
using Number = Carrying<RATES>::Number;
constexpr int SIZE = WIDTH > ORDER ? WIDTH : ORDER + 1;

struct Triangles {
    Batch batch;
    Operand rows, tally;
    long long k, count, trials;
};

__device__ constexpr double difference(int order, int m) {
    return m < 0 || m > order ? 0 : order ? difference(order - 1, m) - difference(order - 1, m - 1) : 1;
}

template <int M = 0>
__device__ inline void fill_difference(Number (&x)[SIZE]) {
    constexpr double ENTRY = difference(ORDER, M);
    x[M] = ENTRY;
    if constexpr (M + 1 < SIZE) fill_difference<M + 1>(x);
}

__device__ inline double data_weight(double d, double) { return d; }
__device__ inline Dual data_weight(double d, Dual) { return {d, d}; }

// A product of positive numbers that cannot overflow, with one logarithm at the end.
struct LogProduct {
    double fraction = 1;
    long long exponent = 0;
    __device__ void times(double factor) {
        fraction *= factor;
        const int high = __double2hiint(fraction);
        exponent += (high >> 20) - 1023;
        fraction = __hiloint2double((high & 0xfffff) | 0x3ff00000, __double2loint(fraction));
    }
    __device__ double logarithm() const { return log(fraction) + exponent * 0.6931471805599453; }
};

// With no penalty, a chain of small pivots can magnify rounding until a dependent column seems to have a pivot. This
// estimates that growth as LINPACK does: it solves U't = the columns' norms, with the signs that make t largest.
struct Growth {
    double squares[SIZE + 1] = {}, owed[SIZE + 1] = {}, t = 0;

    // Takes the data's next row, and gives the least pivot that its column needs.
    __device__ double needed(double weight, const Number (&data)[SIZE]) {
#pragma unroll
        for (int m = 0; m < SIZE; ++m) squares[m] = squares[m + 1] + weight * value_of(data[m]) * value_of(data[m]);
        t = -copysign(sqrt(squares[0]) + fabs(owed[0]), owed[0]);
        return ALIASED * t * t;
    }

    __device__ void advance(bool kept, const Number (&u)[SIZE]) {
#pragma unroll
        for (int m = 0; m + 1 < SIZE; ++m) owed[m] = owed[m + 1] + (kept ? t * value_of(u[m]) : 0);
    }
};

// `factor` is (k, SIZE + 1, count).
__device__ inline void substitute(const double* factor, long long k, long long count, double* coef) {
    double later[SIZE] = {};
#pragma unroll 4
    for (long long j = k - 1; j >= 0; --j) {
        const double* row = factor + j * (SIZE + 1) * count;
        double value = row[SIZE * count];
#pragma unroll
        for (int m = SIZE - 1; m > 0; --m) value -= row[m * count] * later[m - 1], later[m] = later[m - 1];
        coef[j * count] = later[0] = value;
    }
}

// A warp takes one trial of 32 series, and the next warps their other trials, so that the triangles stay in cache.
// `lams` is (trials, count), `out` (3 or 5, trials, count) and `coef` (k, count).
extern "C" __global__ void __launch_bounds__(THREADS, RATES || SOLVE || SIZE > 4 ? 2 : 5)
    band_sweep(const __grid_constant__ Triangles triangles, const double* lams, double* out, double* factor,
               double* coef) {
    const long long warp = Team<1, 32>::in_grid(), count = triangles.count, k = triangles.k;
    const long long series = warp / triangles.trials * 32 + threadIdx.x % 32, size = triangles.trials * count;
    if (series >= count) return;
    const long long job = warp % triangles.trials * count + series;
    const double lam = lams[job];
    if (isnan(lam)) {
        for (int field = 0; field < (RATES ? 5 : 3); ++field) out[field * size + job] = lam;
        if constexpr (SOLVE) {
            for (long long j = 0; j < k; ++j) coef[j * count + series] = lam;
            for (long long j = 0; j < k * (SIZE + 1); ++j) factor[j * count + series] = lam;
        }
        return;
    }
    const char* tally = triangles.batch.locate(triangles.tally, series);
    const double least_pivot = ALIASED * read<double>(tally + WEIGHT * triangles.tally.row);
    const char* row = triangles.batch.locate(triangles.rows, series);

    Window<Number, SIZE> window(RATES ? EMPTY + FAINT / ALIASED * least_pivot : EMPTY);
    LogProduct determinant;
    Growth growth;
    // A search for lambda never comes this low, and its kernel saves the registers.
    const bool unpenalised = (RATES || SOLVE) && lam <= least_pivot;
    double edf = 0;
    int rank = 0;
    for (int j = 0; j < k; ++j, row += triangles.rows.row) {
        Number data[SIZE], penalty[SIZE];
#pragma unroll
        for (int m = 0; m < SIZE; ++m)
            data[m] = m == 0 ? 1 : m < WIDTH ? read<double>(row + m * triangles.rows.column) : 0;
        const Number weight = data_weight(read<double>(row), Number());
        const Number z = read<double>(row + WIDTH * triangles.rows.column);
        const double needed = unpenalised ? fmax(least_pivot, growth.needed(value_of(weight), data)) : least_pivot;
        fill_difference(penalty);
        // The window's last column is still empty, so the narrower row goes first and does not reach it.
        constexpr int SHORT = SIZE > 1 && WIDTH != ORDER + 1 ? SIZE - 1 : SIZE;
        if constexpr (WIDTH < SIZE) window.insert<SHORT>(weight, data, z);
        if (j + ORDER < k) window.insert<WIDTH < SIZE ? SIZE : SHORT>(lam, penalty, 0);
        if constexpr (WIDTH == SIZE) window.insert<SIZE>(weight, data, z);

        const Number pivot = window.d[0], response = window.z[0];
        const bool kept = value_of(pivot) > needed;
        Number rest[SIZE];
#pragma unroll
        for (int m = 1; m < SIZE; ++m) rest[m - 1] = window.u[0][m];
        if constexpr (SOLVE) {
            double* to = factor + j * (SIZE + 1) * count + series;
            to[0] = kept ? value_of(pivot) : 0, to[SIZE * count] = kept ? value_of(response) : 0;
#pragma unroll
            for (int m = 1; m < SIZE; ++m) to[m * count] = kept ? value_of(rest[m - 1]) : 0;
        }
        if (unpenalised) growth.advance(kept, rest);
        window.shift();
        if (kept) {
            determinant.times(value_of(pivot)), ++rank;
            if constexpr (RATES) edf += Divisor<Number>(pivot).growth;
        } else {
            window.insert<SIZE - 1>(pivot, rest, response);  // the row still bears on the later columns
        }
    }
    const double unexplained = read<double>(tally + RSS * triangles.tally.row);
    out += job;
    out[0] = determinant.logarithm(), out[size] = unexplained + value_of(window.squares), out[2 * size] = rank;
    if constexpr (RATES) out[3 * size] = edf, out[4 * size] = unexplained + rate_of(window.squares);
    if constexpr (SOLVE) substitute(factor + series, k, count, coef + series);
}
