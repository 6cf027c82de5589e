// X (coef + low), or y minus that, for every model of a batch. A thread takes a span of a model's rows, with SIMD lanes
// along the rows. Each row is summed in the order of its columns, so its result does not depend on any other.
#include "common/team.cuh"
#include "common/operand.cuh"
#include "common/compensated.cuh"
#include "linalg/row_lanes.cuh"

struct RowsTimesCoef {
    Batch batch;
    // `coef` and `low` are matrices like X, whose `row` is 0 unless each row has its own. `low` and `y` may be null.
    Operand X, coef, low, y;
    long long n, p, count;
    long long span, spans;    // the rows in a span, and the spans in a model
    long long group, groups;  // the models that a thread takes, several if they are short, and the groups in the batch
    long long in_two;         // whether low words are stored too, after all the high ones
};

// The columns that are added to one OffsetSum. Its error grows with their number, so a longer row starts a new one.
constexpr int PANEL = 16;

// Calls body(0), ..., body(T - 1), unrolled on every device.
template <int T, class Body>
__device__ __forceinline__ void each(Body body) {
    if constexpr (T > 1) each<T - 1>(body);
    body(T - 1);
}

// One model's part of an operand.
template <class Stored>
struct Matrix : RowLanes<Stored> {
    const char* base;
    long long row_step, column_step;
    __device__ __forceinline__ Matrix(const RowsTimesCoef& task, const Operand& operand, long long model)
        : RowLanes<Stored>(operand, task.n), base(nth(task.batch.locate(operand, Index(model)), 0)),
          row_step(operand.row), column_step(operand.column) {}
    __device__ const char* at(long long i, long long k) const { return base + i * row_step + k * column_step; }
    __device__ __forceinline__ Real operator()(long long i, long long k = 0) const { return this->get(at(i, k)); }
    __device__ __forceinline__ void prefetch(long long i) const { RowLanes<Stored>::prefetch(at(i, 0)); }
};

struct Predictor {
    const RowsTimesCoef& task;
    Matrix<XType> X;
    Matrix<double> coef, low;
    Matrix<YType> y;
    double* out;

    // Adds the products of `width` columns, from `first` on, to the sums of T vectors of rows. `x(t, k)` reads the
    // panel's entries. If there are several vectors, all rows have the same coefficients.
    template <int T, class Entry>
    __device__ __forceinline__ void add_panel(Pair (&sums)[T], long long row, long long first, int width,
                                              Entry x) const {
        const auto of = [&](const Matrix<double>& words, int k) __attribute__((always_inline)) {
            return T > 1 ? Real(__ldg((const double*)words.at(0, first + k))) : words(row, first + k);
        };
        if constexpr (!EXACT) {
            for (int k = 0; k < width; ++k) {
                const Real b = of(coef, k);
                each<T>([&](int t) { sums[t].hi = fma(x(t, k), b, sums[t].hi); });
            }
            return;
        }
        Real offset[T];
        each<T>([&](int t) { offset[t] = fabs(sums[t].hi); });
        for (int k = 0; k < width; ++k) {
            const Real size = fabs(of(coef, k));
            each<T>([&](int t) { offset[t] = fma(fabs(x(t, k)), size, offset[t]); });
        }
        Flag overflows = false;
        each<T>([&](int t) { offset[t] *= 4, overflows = overflows || offset[t] == infinity(); });
        const auto add_products = [&](auto& sum) __attribute__((always_inline)) {
            for (int k = 0; k < width; ++k) {
                const Real b = of(coef, k), b_low = task.low.base ? of(low, k) : Real(0);
                each<T>([&](int t) { sum[t].add_product(x(t, k), b), sum[t].add_small_product(x(t, k), b_low); });
            }
        };
        OffsetSum fast[T];
        each<T>([&](int t) { fast[t].start(offset[t]), fast[t].add(sums[t].hi), fast[t].lo += sums[t].lo; });
        add_products(fast);
        if (!any(overflows)) return each<T>([&](int t) { sums[t] = fast[t].template total<1, 1>(offset[t]); });
        // Rows whose offset is infinite are summed without one. An infinite term gives what plain addition would.
        TwoDoubleSum slow[T];
        each<T>([&](int t) { slow[t] = TwoDoubleSum(sums[t].hi, sums[t].lo); });
        add_products(slow);
        each<T>([&](int t) {
            const Pair total = two_sum(slow[t].hi, isfinite(slow[t].hi) ? slow[t].lo : 0);
            sums[t] = fast[t].template total<1, 1>(offset[t]);
            set(offset[t] == infinity(), sums[t].hi, total.hi), set(offset[t] == infinity(), sums[t].lo, total.lo);
        });
    }

    // Stores the results of T vectors of rows, from `first` on. One that would pass the last row steps back instead.
    template <int T>
    __device__ __forceinline__ void store(long long first) const {
        long long rows[T];
        Pair sums[T];
        each<T>([&](int t) {
            rows[t] = max(min(first + t * PACK, task.n - PACK), 0ll);
            sums[t] = Pair(task.y.base ? -y(rows[t]) : Real(0), 0);
            y.prefetch(rows[t]);
        });
        for (long long k = 0; k < task.p; k += PANEL) {
            const int width = min(task.p - k, (long long)PANEL);
            const char* starts[T];
            Real panel[T][PANEL];
            each<T>([&](int t) { starts[t] = X.at(rows[t], k); });
            const auto add = [&](auto x) __attribute__((always_inline)) { add_panel(sums, rows[0], k, width, x); };
            X.with_columns(starts, X.column_step, width, panel, add);
        }
        const auto with_sign = [&](Real word) { return task.y.base ? 0 - word : word; };
        each<T>([&](int t) { put_rows(out + rows[t], task.n, with_sign(sums[t].hi)); });
        for (int t = 0; task.in_two && t < T; ++t)
            put_rows(out + task.count * task.n + rows[t], task.n, isfinite(sums[t].hi) ? with_sign(sums[t].lo) : 0);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    rows_times_coef(const __grid_constant__ RowsTimesCoef task, double* out) {
    const long long job = Team<1, 1>::in_grid(blockIdx.x);
    if (job >= task.groups * task.spans) return;
    // On the CPU models vary fastest, so that a span of a shared X stays in cache. On a GPU rows do, to coalesce.
    const long long group = ON_HOST ? job % task.groups : job / task.spans;
    const long long first = (ON_HOST ? job / task.groups : job % task.spans) * task.span;
    const long long end = min(first + task.span, task.n);
    const bool interleaves = ON_HOST && task.coef.row == 0 && task.low.row == 0;
    for (long long model = group * task.group; model < min((group + 1) * task.group, task.count); ++model) {
        const Predictor predictor = {task, {task, task.X, model}, {task, task.coef, model}, {task, task.low, model},
                                     {task, task.y, model}, out + model * task.n};
        // Several vectors of rows are summed at once, to hide the latency of each other's additions.
        long long row = first;
        for (; interleaves && row + 2 * PACK < end; row += 4 * PACK) predictor.store<4>(row);
        if (interleaves && row + PACK < end) predictor.store<2>(row);
        else for (; row < end; row += PACK) predictor.store<1>(row);
    }
}
