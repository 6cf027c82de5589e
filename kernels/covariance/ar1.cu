// Generalised least squares with AR(1) errors, from one pass over a least-squares fit's rows. _covariance/ar1.py has
// the method. Each team takes a whole series.
#include "covariance/scores.cuh"
#include "covariance/outer_products.cuh"
#include "least_squares/solve.cuh"
#include "common/scratch.cuh"

using Lanes = SandwichTeam;

// A row's vector is its z and its residual. Gaps up to SHORT_GAPS have fixed places in the table of pairs.
constexpr int T = TILE_ROWS, WIDTH = P + 1, PAIR_ENTRIES = WIDTH * (WIDTH + 1) / 2, SHORT_GAPS = GAPS < 8 ? GAPS : 8;

// The successive used rows that lie `gap` rows apart: the sums of the outer products of their differences and sums.
struct Pairs {
    Real gap, count, differences[PAIR_ENTRIES], sums[PAIR_ENTRIES];
};

struct Update {
    Real inverse[P * (P + 1) / 2], unscaled_stderr[P], change[P], rho, squares, plain_squares, log_determinant;
};

struct Series {
    ScoreTile<Lanes> scores;
    Real first_row[WIDTH], last_row[WIDTH], differences[T][WIDTH | 1], sums[T][WIDTH | 1];
    Triangle gram;
    Update update;
    Pairs pairs[GAPS];

    __device__ Real& U(int i, int j) { return gram.entries[row_start(Q, i) + j]; }

    // Adds the tile's pairs of this gap to place k, which is new if `size`, the number of places in use, is k.
    __device__ __forceinline__ void add_pairs(int k, int& size, const Real (&gaps)[T], const Segment& segment) {
        Pairs& own = pairs[k];
        if (k == size) {
            Lanes::clear(own), ++size;
            Lanes::sync();
        }
        Real gap = k < SHORT_GAPS ? k + 1 : own.gap, factor[T], count = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            set(gap == 0, gap, gaps[t]);  // an empty place takes the first gap that has none
            factor[t] = one_if(gaps[t] > 0 && gaps[t] == gap), count += factor[t];
        }
        Lanes::sync();
        if (Lanes::lane() == 0) own.gap = gap, own.count += count;
        if (any(count > 0)) {
            add_outer_products<Lanes, WIDTH, WIDTH>(own.differences, differences, factor, segment);
            add_outer_products<Lanes, WIDTH, WIDTH>(own.sums, sums, factor, segment);
        }
        Lanes::sync();
    }

    // Fills the table of pairs, and returns the number of its places that are in use.
    __device__ int read(const Segment& segment) {
        int size = 0;
        Real last = -1;
        for (int j = Lanes::lane(); j < WIDTH; j += Lanes::SIZE) first_row[j] = last_row[j] = 0;
        for (int first = 0, end = segment.longest(); first < end; first += T) {
            scores.take(segment, first, 0);
            Real gaps[T], roots[T];  // the gap is 0 for a row that is not used, and -1 for the first that is
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const Flag used = scores.used[t] > 0;
                gaps[t] = used ? (last < 0 ? -1 : first + t - last) : 0, last = used ? first + t : last;
                roots[t] = WEIGHTED && any(used) ? (used ? sqrt(scores.weight[t]) : 1) : 1;
            }
            for (int j = Lanes::lane(); j < WIDTH; j += Lanes::SIZE) {
                Real before = last_row[j], earliest = first_row[j];
#pragma unroll
                for (int t = 0; t < T; ++t) {
                    const Real value = j < P ? scores.z[t][j] * roots[t] : WEIGHTED ? scores.score[t] / roots[t] : scores.score[t];
                    differences[t][j] = value - before, sums[t][j] = value + before;
                    set(gaps[t] != 0, before, value), set(gaps[t] < 0, earliest, value);
                }
                last_row[j] = before, first_row[j] = earliest;
            }
            Lanes::sync();
            for (int k = 0; k < GAPS; ++k) {
                Flag waiting = false;
#pragma unroll
                for (int t = 0; t < T; ++t) waiting |= gaps[t] > 0;
                if (!Lanes::anyone(waiting)) break;
                add_pairs(k, size, gaps, segment);
#pragma unroll
                for (int t = 0; t < T; ++t) set(gaps[t] == pairs[k].gap, gaps[t], 0);
            }
        }
        return size;
    }

    // Leaves in `gram` the R factor of the whitened rows, for the rho at `place`. Returns the REML criterion.
    __device__ __noinline__ Real factor_at(Real place, int size, Real df) {
        const Real log_size = log_magnitude(place);
        Lanes::sync();
        for (int i = 0; i < WIDTH; ++i)
            for (int j = i + Lanes::lane(); j < WIDTH; j += Lanes::SIZE)
                U(i, j) = (first_row[i] * first_row[j] + last_row[i] * last_row[j]) / 2;
        Real log_determinant = 0;
        for (int k = 0; k < size; ++k) {
            const Pairs& own = pairs[k];
            if (!any(own.count > 0)) continue;
            const Flag reverses = place < 0 && (truncated(own.gap) & 1) != 0;
            const PairWeights weights = pair_weights(fmax(own.gap, 1.0) * log_size, one_if(reverses));
            log_determinant += own.count * weights.log_variance;
            for (int i = 0; i < WIDTH; ++i) {
                for (int j = i + Lanes::lane(), at = row_start(WIDTH, i); j < WIDTH; j += Lanes::SIZE)
                    U(i, j) += weights.differences * own.differences[at + j] + weights.sums * own.sums[at + j];
            }
        }
        if (Lanes::lane() == 0) update.log_determinant = log_determinant;
        Lanes::sync();
        cholesky<Lanes>(gram.entries);
        Real logs = 0;
        for (int j = 4 * Lanes::lane(); j < P; j += 4 * Lanes::SIZE) {  // the product of four pivots is in range
            Real product = 1;
            for (int i = j; i < min(j + 4, P); ++i) product *= U(i, i) > 0 ? U(i, i) : 1;
            logs += log(product);
        }
        return reml_criterion(log_determinant, Lanes::sum(logs), U(P, P), df);
    }

    // The place of the least criterion: the best of a grid, refined by Brent's method.
    __device__ Real search(int size, Real df) {
        constexpr double grid[] = {GRID};
        constexpr int POINTS = sizeof grid / sizeof(double);
        Real best = grid[0], above = best, below = best, least = infinity(), at_above = least, at_below = least, before = least;
#pragma unroll
        for (int k = 0; k < POINTS; ++k) {
            const Real score = factor_at(grid[k], size, df);
            set(best == grid[k ? k - 1 : 0], below, grid[k]), set(best == grid[k ? k - 1 : 0], at_below, score);
            const Flag wins = score < least;
            set(wins, above, grid[k ? k - 1 : 0]), set(wins, at_above, before), set(wins, at_below, infinity());
            set(wins, best, grid[k]), set(wins, least, score), before = score;
        }
        BrentState state = brent_start(above, best, below, at_above, least, at_below);
        for (int step = 0; step < MOST_TRIALS && Lanes::anyone(!isnan(state.trial)); ++step)
            state = next_trial(factor_at(isnan(state.trial) ? state.x : state.trial, size, df), one_if(Flag(step >= 10 && step % 2)), state);
        return state.x;
    }

    // With U the factor of the whitened z, the new R^-1 is B U^-1, and the coefficients move by that times U's last column.
    __device__ void conclude(Real place) {
        for (int i = Lanes::lane(); i < P; i += Lanes::SIZE) {
            Real *row = update.inverse + row_start(P, i), square = 0, change = 0;
            for (int j = i; j < P; ++j) {
                Real value = scores.root.row(i)[j];
                for (int k = i; k < j; ++k) value -= row[k] * U(k, j);
                row[j] = U(j, j) > 0 ? value / U(j, j) : 0;
                square += row[j] * row[j], change += row[j] * U(j, P);
            }
            update.unscaled_stderr[i] = sqrt(square), update.change[i] = change;
        }
        if (Lanes::lane() == 0) {
            update.rho = correlation(place), update.squares = U(P, P) * U(P, P), update.plain_squares = 1;
            for (int i = P - 1; i >= 0; --i) {
                Real value = U(i, P);
                for (int j = i + 1; j < P; ++j) value -= U(i, j) * first_row[j];
                first_row[i] = U(i, i) > 0 ? value / U(i, i) : 0, update.plain_squares += first_row[i] * first_row[i];
            }
        }
        Lanes::sync();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    ar1(const __grid_constant__ Rows rows, const __grid_constant__ Fitted fitted, Records<Update> updates, double* overflow) {
    const Job<Lanes> job(blockIdx.x, rows.count);
    const Segment segment = Segment::of(rows, job.index, 0, shared);
    Series& series = scratch<Lanes, Series>(shared, overflow, blockIdx.x);
    series.scores.start(fitted, segment.model);
    Lanes::clear(series.gram);
    const int size = series.read(segment);
    const Real df = fitted.nobs.at(segment.model) - fitted.rank.at(segment.model), place = series.search(size, df);
    series.factor_at(place, size, df);
    series.conclude(place);
    if (job.stores) Lanes::copy(updates[job.index], series.update);
}
