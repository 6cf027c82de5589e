// One pass of IRLS over a segment, on the CPU: computes the working values of IRLS_ROWS rows, then sums their products.
#include "glm/working_row.cuh"

// Adds X'WX to the leading columns of the packed triangle G, while prefetching the next rows of `segment`.
template <int T, int COLUMNS>
__forceinline__ void add_products(Real* __restrict__ G, const Real (&x)[T][COLUMNS], const Real (&weights)[T],
                                  const Segment& segment) {
    for (int j = 0; j < COLUMNS; ++j) {
        segment.prefetch(T / 8);
        Real weighted[T];
#pragma unroll
        for (int t = 0; t < T; ++t) weighted[t] = weights[t] * x[t][j];
        IN_VECTORS
        for (int k = j; k < COLUMNS; ++k) {
            Real parts[2] = {};  // two independent chains of additions
#pragma unroll
            for (int t = 0; t < T; ++t) parts[t % 2] += weighted[t] * x[t][k];
            G[row_start(Q, j) + k] += parts[0] + parts[1];
        }
    }
}

struct RowTile {
    Real x[IRLS_ROWS][P], in_basis[PRECONDITIONED ? IRLS_ROWS : 1][P];
};

// Whether the products read X where it is staged. Otherwise they read a copy, with zeros for the rows that do not count.
constexpr bool IN_PLACE = PACK > 1 && !(WEIGHTED || OMIT || INTERCEPT_ONLY);

template <int PHASE>
struct RowPass : WorkingRows<PHASE> {
    static constexpr int T = IRLS_ROWS;

    template <class Staging>
    static __forceinline__ const auto& design(const Staging& segment, int first, const RowTile& tile) {
        if constexpr (IN_PLACE) return segment.template tile<T>(first);
        else return tile.x;
    }

    // The attribute keeps short loops from becoming calls of the C library.
    template <class Team>
    __attribute__((no_builtin("memcpy", "memset")))
    void sum(const Segment& segment, Accumulator& __restrict__ accumulator, RowTile& __restrict__ tile, bool) const {
        Team::clear(accumulator);
        Real* G = accumulator.triangle.entries;
        WorkingRows<PHASE> work = *this;  // a local, whose totals can stay in registers
        const IrlsState model = work.iterate.state;
        const Whole length = segment.length;
        for (int first = 0, longest = greatest_of(length); first < longest; first += T) {
            segment.stage(first);
            const int count = min(T, longest - first);
            const auto& x = design(segment, first, tile);
            // An array for each field, so that the compiler drops those which the formulas do not read.
            Real y[T], prior[T], offset[T], linear[T], change[T], variance[T], bound[T], weight[T], score[T];
            Flag counts[T];
            for (int t = 0; t < count; ++t) {
                Response response;
                response.load(segment, first + t);
                for (int j = 0; !IN_PLACE && j < P; ++j) tile.x[t][j] = INTERCEPT_ONLY ? 1 : segment.entry(first + t, j);
                counts[t] = first + t < length && response.counts(x[t]);
                for (int j = 0; (WEIGHTED || OMIT) && j < P; ++j) set(!counts[t], tile.x[t][j], 0);
                const Observation row = work.observe(x[t], tile.in_basis[PRECONDITIONED ? t : 0], response);
                y[t] = row.y, prior[t] = row.prior, offset[t] = row.offset, linear[t] = row.linear;
                change[t] = row.change, variance[t] = row.eta_variance, bound[t] = row.eta_bound;
            }
            for (int t = count; t < T; ++t) {
                weight[t] = score[t] = 0;
                for (int j = 0; !IN_PLACE && j < P; ++j) tile.x[t][j] = 0;
                for (int j = 0; PRECONDITIONED && j < P; ++j) tile.in_basis[t][j] = 0;
            }
            const auto row = [&](int t) __attribute__((always_inline)) {
                return Observation{y[t], WEIGHTED ? prior[t] : Real(1), HAS_OFFSET ? offset[t] : Real(0),
                                   linear[t], change[t], variance[t], bound[t]};
            };
            PhaseOf<PHASE>::row(row, count, model, [&](int t, const auto& sums) __attribute__((always_inline)) {
                work.add_to_totals(sums, counts[t]);
                weight[t] = counts[t] ? sums.weight : 0, score[t] = counts[t] ? sums.score : 0;
            });
            const auto& basis = *(const Real(*)[T][P])(PRECONDITIONED ? tile.in_basis : x);
            add_products(G, basis, weight, segment);
            for (int j = 0; j < P; ++j) {
                TwoDoubleSum sum = {G[row_start(Q, j) + P], accumulator.low[j]};
#pragma unroll
                for (int t = 0; t < T; ++t) work.add_score(sum, x[t][j], score[t]);
                G[row_start(Q, j) + P] = sum.hi, accumulator.low[j] = sum.lo;
                for (int t = 0; PHASE == START && t < T; ++t) G[row_start(Q, j) + P + 1] += weight[t] * basis[t][j];
            }
        }
        work.template store_totals<Team>(accumulator, true);
    }
};
