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

template <int PHASE>
struct RowPass : WorkingRows<PHASE> {
    template <class Team>
    void sum(const Segment& segment, Accumulator& accumulator, RowTile& __restrict__ tile, bool) {
        constexpr int T = IRLS_ROWS;
        Team::clear(accumulator);
        Real* G = accumulator.triangle.entries;
        const auto& basis = *(Real(*)[T][P])(PRECONDITIONED ? tile.in_basis : tile.x);
        const IrlsState model = this->iterate.state;
        for (int first = 0; first < greatest_of(segment.length); first += T) {
            segment.stage(first);
            Real weight[T], score[T];
            for (int t = 0; t < T; ++t) {
                const int i = segment.can_read(first + t) ? first + t : first;
                Response response;
                response.load(segment, i);
                Real* x = tile.x[t];
                for (int j = 0; j < P; ++j) x[j] = INTERCEPT_ONLY ? 1 : segment.entry(i, j);
                const Flag counts = first + t < segment.length && response.counts(x);
                for (int j = 0; (WEIGHTED || OMIT || INTERCEPT_ONLY || PACK == 1) && j < P; ++j) set(!counts, x[j], 0);
                const auto row = this->work(x, tile.in_basis[PRECONDITIONED ? t : 0], response, model, counts);
                weight[t] = counts ? row.weight : 0, score[t] = counts ? row.score : 0;
            }
            add_products(G, basis, weight, segment);
            for (int j = 0; j < P; ++j) {
                TwoDoubleSum sum = {G[row_start(Q, j) + P], accumulator.low[j]};
#pragma unroll
                for (int t = 0; t < T; ++t) this->add_score(sum, tile.x[t][j], score[t]);
                G[row_start(Q, j) + P] = sum.hi, accumulator.low[j] = sum.lo;
                for (int t = 0; PHASE == START && t < T; ++t) G[row_start(Q, j) + P + 1] += weight[t] * basis[t][j];
            }
        }
        this->template store_totals<Team>(accumulator, true);
    }
};
