// Reads the rows of a model into register tiles, and zeroes those with weight 0 or an omitted NaN.
#include "least_squares/segment.cuh"
#include "rules.h"

// Each lane holds T rows of X (WIDTH = P) or of [X | y | 1] (WIDTH = Q). Rows are dealt cyclically to the team's row
// lanes, and groups of RUN adjacent columns to its column lanes. An unused row holds zeros, and its bit of `live` is 0.
template <class Team, int T, int WIDTH, int RUN = 1>
struct Tile {
    static constexpr int HEIGHT = T * Team::ROWS, SLOTS = ceil_div(WIDTH, Team::COLUMNS * RUN) * RUN;
    static constexpr bool AUGMENTED = WIDTH > P;
    static_assert(T <= (PACK > 1 ? 16 : 32) && P % RUN == 0, "a row has one bit of `live`, and a run does not straddle the end of X");

    Real x[T][SLOTS], y[T], w[T];
    Bits live;

    __device__ static int column(int slot) { return first_column(slot) + Team::column() * RUN; }
    __device__ static constexpr int first_column(int slot) { return slot / RUN * RUN * Team::COLUMNS + slot % RUN; }
    __device__ static constexpr int last_column(int slot) { return first_column(slot) + (Team::COLUMNS - 1) * RUN; }
    __device__ static bool in_X(int slot) {
        return last_column(slot) < P || (first_column(slot) < P && column(slot) < P);
    }

    __device__ Flag is_live(int t) const { return (live >> t & 1) != 0; }
    __device__ Real weight(int t) const { return WEIGHTED ? w[t] : one_if(is_live(t)); }

    __device__ __forceinline__ void load(const Segment& segment, int first) {
        if (!load_whole(segment, first)) load_entries(segment, first);
        if constexpr (WEIGHTED || OMIT) clear_unused_rows();
    }

    // Multiplies each row by the root of its weight.
    __device__ void weigh() {
        if constexpr (WEIGHTED) {
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const Real root = sqrt(w[t]);
                y[t] *= root;
#pragma unroll
                for (int slot = 0; slot < SLOTS; ++slot) x[t][slot] *= root;
            }
        }
    }

  private:
    // On the CPU, contiguous rows that every job of a pack has need no staging.
    template <class Pack>
    __device__ __forceinline__ bool load_whole(const Pack& segment, int first) {
        if constexpr (PACK > 1) {
            if (!segment.load_whole(first, x, y, w)) return false;
            live = (1u << T) - 1;
#pragma unroll
            for (int t = 0; t < T; ++t)
                if constexpr (AUGMENTED) x[t][P] = y[t], x[t][P + 1] = 1;
        }
        return PACK > 1;
    }

    __device__ __forceinline__ void load_entries(const Segment& segment, int first) {
        segment.stage(first);
        Bits present = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) present |= bit_if(first + t * Team::ROWS + Team::row() < segment.length, t);
        live = present;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = first + t * Team::ROWS + Team::row();
            const bool inside = segment.can_read(i);
#pragma unroll
            for (int slot = 0; PACK == 1 && slot < SLOTS; ++slot) x[t][slot] = 0;  // a pack fills every slot
#pragma unroll
            for (int slot = 0; slot < SLOTS; slot += RUN)
                if (inside && in_X(slot)) segment.load_run<RUN>(&x[t][slot], i, column(slot));
            y[t] = !AUGMENTED && inside ? segment.target(i) : 0;
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) {
                if (!AUGMENTED || last_column(slot) < P) continue;
                if (inside && column(slot) == P) x[t][slot] = segment.target(i);
                if (inside && column(slot) == P + 1) x[t][slot] = one_if(i < segment.length);
            }
            w[t] = WEIGHTED && inside ? segment.weight(i) : 0;
        }
    }

    __device__ void clear_unused_rows() {
        Bits unused = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            Flag missing = y[t] != y[t] || (WEIGHTED && w[t] != w[t]);
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) missing |= x[t][slot] != x[t][slot];
            unused |= bit_if((OMIT && missing) || (WEIGHTED && w[t] == 0), t);
        }
        if constexpr (OMIT) unused = Team::over_columns(unused, [](Bits a, Bits b) { return a | b; });
        clear(unused);
    }

    __device__ __forceinline__ void clear(Bits unused) {
        live &= ~unused;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const Flag clears = (unused >> t & 1) != 0;
            set(clears, y[t], 0), set(clears, w[t], 0);
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) set(clears, x[t][slot], 0);
        }
    }
};

// Accumulates the scalars that accompany an R factor: the number of rows used, the sum of their log weights, and
// whether any value is not finite or is under TINY_VALUE.
struct Tally {
    Whole nobs = 0;
    Bits largest = 0, smallest = ~Bits(0);  // magnitudes; `smallest` less one, so that zeros wrap round
    Real log_weights = 0;

    __device__ void see(Real value) {
        const Bits word = magnitude_bits(value);
        largest = max(largest, word), smallest = min(smallest, word - 1);
    }

    // Call before `tile.weigh()`.
    template <class Team, int T, int WIDTH, int RUN>
    __device__ void add(const Tile<Team, T, WIDTH, RUN>& tile) {
        inspect(tile), count(tile);
    }

    template <class Team, int T, int WIDTH, int RUN>
    __device__ void inspect(const Tile<Team, T, WIDTH, RUN>& tile) {
#pragma unroll
        for (int t = 0; t < T; ++t) {
            if constexpr (!Tile<Team, T, WIDTH, RUN>::AUGMENTED) see(tile.y[t]);
#pragma unroll
            for (int slot = 0; slot < tile.SLOTS; ++slot) see(tile.x[t][slot]);
        }
    }

    template <class Team, int T, int WIDTH, int RUN>
    __device__ void count(const Tile<Team, T, WIDTH, RUN>& tile) {
        nobs += bits_set(tile.live);
        Real fraction = 1;
        Whole exponent = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            if (WEIGHTED && any(tile.is_live(t))) {
                see(tile.w[t] < 0 ? not_a_number() : tile.w[t]);
                Whole power;
                set(tile.is_live(t), fraction, fraction * frexp(tile.w[t], &power));
                exponent += power;
            }
        }
        if constexpr (WEIGHTED) log_weights += log(fraction) + real(exponent) * 0.6931471805599453;
    }

    // All lanes call; lane 0 writes.
    template <class Team>
    __device__ void store(Triangle& triangle, bool stores) const {
        const Whole rows = Team::sum_rows(nobs);
        const Real logs = WEIGHTED ? Team::sum_rows(log_weights) : 0;
        const Bits top = Team::greatest(largest), bottom = Team::least(smallest);
        if (Team::lane() > 0 || !stores) return;
        triangle.nobs = real(rows), triangle.log_weights = logs;
        triangle.invalid = one_if(top >= magnitude_bits(infinity()));
        triangle.tiny = one_if(bottom < magnitude_bits(TINY_VALUE));
    }
};
