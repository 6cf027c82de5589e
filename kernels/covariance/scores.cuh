// The rows' scores in the basis of R, a tile at a time. "traced.h" holds `row_score` and `discounted`.
#include "least_squares/rows.cuh"
#include "common/compensated.cuh"
#include "covariance/fitted.cuh"
#include "traced.h"

// A team's scratch. After `take`, row t of the tile has the score vector `score[t] * z[t]`, where z = B'x, and the
// working weight `weight[t]`, and `used[t]` is 1. A row that is omitted, has weight 0 or is past the end has zeros.
template <class Team>
struct ScoreTile {
    static constexpr int T = TILE_ROWS;
    BreadRoot root;
    Real coef[P], low[P], unit, parameter, root_error, cancels;
    Real columns[P][T + 1], z[T][P | 1];  // odd widths spread a GPU's lanes over the banks of shared memory
    Real score[T], weight[T], used[T];

    // The whole team calls `start`, and then `take` for each tile in turn.
    __device__ void start(const Fitted& fitted, Index model) {
        fitted.root.copy<Team>(root.entries, model);
        fitted.coef.copy<Team>(coef, model), fitted.low.copy<Team>(low, model);
        if (Team::lane() > 0) return;
        unit = fitted.unit.at(model), parameter = fitted.parameter.at(model), root_error = fitted.root_error.at(model);
        Real size = 0;
        for (int j = 0; fitted.is_dependent && j < P; ++j) size += fabs(fitted.coef.at(model, j)) * fitted.scale.at(model, j);
        cancels = one_if(!fitted.is_dependent || !(size <= MOST_CANCELLED * unit));
    }

    // Lanes take turns at the columns of z, and then at the rows, so that each row's link is evaluated once. Unless
    // IN_BASIS, z is x itself.
    template <bool IN_BASIS = true>
    __device__ __forceinline__ void take(const Segment& segment, int first, double power) {
        Tile<Team, T, P> tile;
        tile.load(segment, first);
#pragma unroll
        for (int slot = 0; PACK == 1 && slot < tile.SLOTS; ++slot) {
            if (!tile.in_X(slot)) continue;
#pragma unroll
            for (int t = 0; t < T; ++t) columns[tile.column(slot)][t] = tile.x[t][slot];
        }
        const auto x = [&](int t, int j) -> const Real& {
            if constexpr (PACK > 1) return tile.x[t][j];
            else return columns[j][t];
        };
        Team::sync();
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            Real sums[T] = {};
            for (int i = 0; IN_BASIS && i <= root.last_row(j); ++i) {
                const Real entry = root.row(i)[j];
#pragma unroll
                for (int t = 0; t < T; ++t) sums[t] += x(t, i) * entry;
            }
#pragma unroll
            for (int t = 0; t < T; ++t) z[t][j] = IN_BASIS ? sums[t] : x(t, j);
        }
        Team::sync();
        const Flag is_exact = cancels > 0;
        for (int t = Team::lane(); t < T; t += Team::SIZE) {
            FittedRow row = {};
            for (int j = 0; !all(is_exact) && j < P; ++j) row.linear += x(t, j) * coef[j];
            if (any(is_exact)) {
                TwoDoubleSum sum = {0, 0};
                for (int j = 0; j < P; ++j) sum.add_product(x(t, j), coef[j]), sum.add_small_product(x(t, j), low[j]);
                const Pair linear = two_sum(sum.hi, sum.lo);
                set(is_exact, row.linear, linear.hi), set(is_exact, row.linear_low, linear.lo);
            }
            // A tile has only y - offset, and a GPU cannot index its registers by t.
            if constexpr (Team::ALONE && !HAS_OFFSET) row.y = tile.y[t], row.prior = WEIGHTED ? tile.w[t] : 1;
            else if (const int i = first + t; segment.can_read(i))
                row.y = segment.response(i), row.prior = segment.weight(i), row.offset = segment.known(i);
            const RowScore own = row_score(row, unit, parameter);
            Real leverage = 0;
            for (int j = 0; power > 0 && j < P; ++j) leverage += own.weight * z[t][j] * z[t][j];
            const Real value = power > 0 ? discounted(own.score, leverage, power, root_error) : own.score;
            score[t] = tile.is_live(t) && unit != 0 ? value : 0;
            weight[t] = tile.is_live(t) ? own.weight : 0, used[t] = one_if(tile.is_live(t));
        }
        Team::sync();
    }
};
