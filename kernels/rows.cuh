// Reads the rows of a model into register tiles. Dtypes, strides, weights and omitted rows end here.
#include "team.cuh"
#include "operand.cuh"
#include "records.h"
#include "rules.h"

// Each of `count` models is cut into `segments` runs of `segment_rows` rows; the last run may be shorter.
struct Rows {
    Batch batch;
    Operand X, y, weights, offset;
    long long n, segment_rows, segments, count;
    const long long* models;  // their numbers in the batch, or null for all of it

    __device__ long long model(long long item) const { return models ? models[item] : item; }
};

struct Segment {
    const Rows& rows;
    long long model;
    int length;
    const char *X, *y, *weights, *offset;

    __device__ Segment(const Rows& rows, long long item, long long part) : rows(rows), model(rows.model(item)) {
        const long long first = part * rows.segment_rows;
        length = int(min(rows.segment_rows, rows.n - first));
        X = rows.batch.locate(rows.X, model) + first * rows.X.row;
        y = rows.batch.locate(rows.y, model) + first * rows.y.row;
        weights = rows.batch.locate(rows.weights, model) + first * rows.weights.row;
        offset = rows.batch.locate(rows.offset, model) + first * rows.offset.row;
    }

    __device__ double response(int i) const { return read<YType>(y + i * rows.y.row); }
    __device__ double weight(int i) const { return WEIGHTED ? read<WeightType>(weights + i * rows.weights.row) : 1; }
    __device__ double known(int i) const { return HAS_OFFSET ? read<OffsetType>(offset + i * rows.offset.row) : 0; }
    __device__ double target(int i) const { return HAS_OFFSET ? response(i) - known(i) : response(i); }

    __device__ const char* entry(int i, int j) const {
        if constexpr (DENSE) return X + ((long long)i * P + j) * sizeof(XType);
        else return X + i * rows.X.row + j * rows.X.column;
    }

    // RUN adjacent entries of row i, from column j, which is a multiple of RUN.
    template <int RUN>
    __device__ void load_run(double* to, int i, int j) const {
        if constexpr (RUN == 2 && PAIRS_ALIGNED) {
            const XPair pair = __ldg((const XPair*)entry(i, j));
            to[0] = pair.x, to[1] = pair.y;
        } else {
#pragma unroll
            for (int k = 0; k < RUN; ++k) to[k] = read<XType>(entry(i, j + k));
        }
    }
};

// T rows a lane, of X alone (WIDTH = P) or of [X | y | 1] (WIDTH = Q). Lanes take turns at rows, and at runs of RUN
// columns. Rows that count nowhere hold zeros.
template <class Team, int T, int WIDTH, int RUN = 1>
struct Tile {
    static constexpr int HEIGHT = T * Team::ROWS, SLOTS = ceil_div(WIDTH, Team::COLUMNS * RUN) * RUN;
    static constexpr bool AUGMENTED = WIDTH > P;
    static_assert(T <= 32 && P % RUN == 0, "a row has one bit of `live`, and a run does not straddle the end of X");

    double x[T][SLOTS], y[T], w[T];
    unsigned live;

    __device__ static int column(int slot) { return first_column(slot) + Team::column() * RUN; }
    __device__ static constexpr int first_column(int slot) { return slot / RUN * RUN * Team::COLUMNS + slot % RUN; }
    __device__ static constexpr int last_column(int slot) { return first_column(slot) + (Team::COLUMNS - 1) * RUN; }
    __device__ static bool in_X(int slot) {
        return last_column(slot) < P || (first_column(slot) < P && column(slot) < P);
    }

    __device__ bool is_live(int t) const { return live >> t & 1; }
    __device__ double weight(int t) const { return WEIGHTED ? w[t] : is_live(t); }

    __device__ void load(const Segment& segment, int first) {
        live = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            const int i = first + t * Team::ROWS + Team::row();
            const bool inside = i < segment.length;
            live |= unsigned(inside) << t;
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) x[t][slot] = 0;
#pragma unroll
            for (int slot = 0; slot < SLOTS; slot += RUN)
                if (inside && in_X(slot)) segment.load_run<RUN>(&x[t][slot], i, column(slot));
            y[t] = !AUGMENTED && inside ? segment.target(i) : 0;
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) {
                if (!AUGMENTED || last_column(slot) < P) continue;
                if (inside && column(slot) == P) x[t][slot] = segment.target(i);
                if (inside && column(slot) == P + 1) x[t][slot] = 1;
            }
            w[t] = WEIGHTED && inside ? segment.weight(i) : 0;
        }
        if constexpr (WEIGHTED || OMIT) clear_unused_rows();
    }

    // Multiplies each row by the root of its weight.
    __device__ void weigh() {
        if constexpr (WEIGHTED) {
#pragma unroll
            for (int t = 0; t < T; ++t) {
                const double root = sqrt(w[t]);
                y[t] *= root;
#pragma unroll
                for (int slot = 0; slot < SLOTS; ++slot) x[t][slot] *= root;
            }
        }
    }

  private:
    __device__ void clear_unused_rows() {
        unsigned unused = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            bool missing = y[t] != y[t] || w[t] != w[t];
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) missing |= x[t][slot] != x[t][slot];
            unused |= unsigned((OMIT && missing) || (WEIGHTED && w[t] == 0)) << t;
        }
        if constexpr (OMIT) unused = Team::over_columns(unused, [](unsigned a, unsigned b) { return a | b; });
        live &= ~unused;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            if (!(unused >> t & 1)) continue;
            y[t] = w[t] = 0;
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot) x[t][slot] = 0;
        }
    }
};

// What a Triangle records of its rows besides their values. Magnitudes are compared by their high words, which keeps
// this off the floating-point pipe.
struct Tally {
    int nobs = 0;
    unsigned largest = 0, smallest = ~0u;  // `smallest` is less one, so that zeros wrap round and are passed over
    double log_weights = 0;

    __device__ void see(double value) {
        const unsigned word = (__double2hiint(value) & 0x7fffffff) | min(unsigned(__double2loint(value)), 1u);
        largest = max(largest, word), smallest = min(smallest, word - 1);
    }

    // Takes a tile before it is weighed.
    template <class Team, int T, int WIDTH, int RUN>
    __device__ void add(const Tile<Team, T, WIDTH, RUN>& tile) {
        nobs += __popc(tile.live);
        double fraction = 1;
        int exponent = 0;
#pragma unroll
        for (int t = 0; t < T; ++t) {
            see(tile.y[t]);
#pragma unroll
            for (int slot = 0; slot < tile.SLOTS; ++slot) see(tile.x[t][slot]);
            if (WEIGHTED && tile.is_live(t)) {
                see(tile.w[t] < 0 ? not_a_number() : tile.w[t]);
                int power;
                fraction *= frexp(tile.w[t], &power);
                exponent += power;
            }
        }
        if constexpr (WEIGHTED) log_weights += log(fraction) + exponent * 0.6931471805599453;
    }

    // All lanes call; lane 0 writes.
    template <class Team>
    __device__ void store(Triangle& triangle, bool stores) const {
        const int rows = Team::sum_rows(nobs);
        const double logs = WEIGHTED ? Team::sum_rows(log_weights) : 0;
        const unsigned top = Team::greatest(largest), bottom = Team::least(smallest);
        if (Team::lane() > 0 || !stores) return;
        triangle.nobs = rows, triangle.log_weights = logs;
        triangle.invalid = top >= 0x7ff00000u, triangle.tiny = bottom < unsigned(__double2hiint(TINY_VALUE));
    }
};
