// The first half of a step of refinement: g = X'W(y - Xb), with the residual and the sums in two doubles.
#include "least_squares/rows.cuh"
#include "common/compensated.cuh"
#include "least_squares/solution.cuh"

template <int LEVEL> struct SumAt { using Type = OffsetSum; };
template <> struct SumAt<FINE> { using Type = TwoDoubleSum; };

// The Sums of a segment, as high and low parts.
struct SumsInTwo { Sums parts[2]; };

// Sums the gradient, r'Wr, and the moments of y about `estimate.center`. The team is at most a warp, and all of it
// calls. COARSE takes the low parts of the coefficients as zero.
template <class Team, int T, int LEVEL>
__device__ void sum_gradient(const Segment& segment, const Factor& factor, const Real* coef, const Estimate& estimate,
                             SumsInTwo& result, bool stores) {
    Sums* sums = result.parts;
    using Sum = typename SumAt<LEVEL>::Type;
    using GradientTile = Tile<Team, T, P, P % (2 * Team::COLUMNS) == 0 ? 2 : 1>;
    constexpr int SLOTS = GradientTile::SLOTS, GC = Team::COLUMNS;
    constexpr int ROWS = Team::ALONE ? T : 1;  // interleaved, to hide latency in a team of one lane
    GradientTile tile;

    // An OffsetSum needs an offset of 4 times the sum of its terms' magnitudes. For a weighted residual that sum is at
    // most size_of_terms, and for entry j of the gradient at most |x_j| |r|, by Cauchy-Schwarz.
    const Real residual_offset = LEVEL == COARSE ? 4 * size_of_terms<Team>(factor, coef, estimate.response) : 0;
    const auto gradient_offset = [&](int slot) {
        return LEVEL == COARSE && tile.in_X(slot) ? 4 * factor.scale[tile.column(slot)] * estimate.residual : 0;
    };
    const Real center = estimate.center;
    Pair minus_b[SLOTS];
    Sum gradient[SLOTS];
#pragma unroll
    for (int m = 0; m < SLOTS; ++m) {
        minus_b[m].hi = tile.in_X(m) ? -coef[tile.column(m)] : 0;
        minus_b[m].lo = LEVEL == FINE && tile.in_X(m) ? -estimate.low[tile.column(m)] : 0;
        gradient[m].start(gradient_offset(m));
    }
    Real squares = 0, shifted = 0, shifted_squares = 0;
    for (int first = 0, end = segment.longest(); first < end; first += tile.HEIGHT) {
        tile.load(segment, first);
#pragma unroll
        for (int t0 = 0; t0 < T; t0 += ROWS) {
            Real offset[ROWS];
            Sum sum[ROWS];
            Pair weighed[ROWS];
#pragma unroll ROWS
            for (int r = 0, t = t0; r < ROWS; ++r, ++t) {
                offset[r] = WEIGHTED && tile.is_live(t) ? residual_offset * rsqrt(tile.w[t]) : residual_offset;
                sum[r].start(offset[r]);
                sum[r].add(Team::column() == 0 ? tile.y[t] : 0);
            }
#pragma unroll
            for (int m = 0; m < SLOTS; ++m) {
#pragma unroll ROWS
                for (int r = 0; r < ROWS; ++r) {
                    sum[r].add_product(tile.x[t0 + r][m], minus_b[m].hi);
                    if constexpr (LEVEL == FINE) sum[r].add_small_product(tile.x[t0 + r][m], minus_b[m].lo);
                }
            }
#pragma unroll ROWS
            for (int r = 0, t = t0; r < ROWS; ++r, ++t) {
                const Pair residual = sum[r].template total<1, GC>(offset[r]);
                weighed[r] = residual;
                if constexpr (WEIGHTED) {
                    weighed[r] = two_product(tile.w[t], residual.hi);
                    weighed[r].lo += tile.w[t] * residual.lo;
                }
                squares += weighed[r].hi * residual.hi;
                const Real distance = tile.is_live(t) ? tile.y[t] - center : 0;
                const Real weighed_distance = WEIGHTED ? tile.w[t] * distance : distance;
                shifted += weighed_distance;
                shifted_squares += weighed_distance * distance;
            }
#pragma unroll
            for (int m = 0; m < SLOTS; ++m) {
#pragma unroll ROWS
                for (int r = 0; r < ROWS; ++r) {
                    gradient[m].add_product(tile.x[t0 + r][m], weighed[r].hi);
                    gradient[m].add_small_product(tile.x[t0 + r][m], weighed[r].lo);
                }
            }
        }
    }
#pragma unroll
    for (int m = 0; m < SLOTS; ++m) {
        const Pair total = gradient[m].template total<GC, Team::SIZE>(gradient_offset(m));
        if (stores && Team::row() == 0 && tile.in_X(m))
            sums[0].gradient[tile.column(m)] = total.hi, sums[1].gradient[tile.column(m)] = total.lo;
    }
    squares = Team::sum_rows(squares), shifted = Team::sum_rows(shifted), shifted_squares = Team::sum_rows(shifted_squares);
    if (stores && Team::lane() == 0) {
        sums[0].squares = squares, sums[0].shifted = shifted, sums[0].shifted_squares = shifted_squares;
        sums[1].squares = sums[1].shifted = sums[1].shifted_squares = 0;
    }
    Team::sync();
}
