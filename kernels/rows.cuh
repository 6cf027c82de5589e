// Reads the rows of a model into register tiles. Layouts, dtypes, strides, weights and omitted rows end here.
#include "team.cuh"
#include "operand.cuh"
#include "records.h"
#include "rules.h"

// Each of `count` models is cut into `segments` runs of `segment_rows` rows; later runs may be short, or empty.
struct Rows {
    Batch batch;
    Operand X, y, weights, offset;
    Operand column;      // if HAS_COLUMN, the last column of the design; `missing` stands for NaN in it
    Operand begin, end;  // if RAGGED, the model's places in `order`, or in the arrays themselves unless ORDERED
    long long n, segment_rows, segments, count;
    const long long* models;  // their numbers in the batch, or null for all of it
    const long long* order;
    double missing;

    __device__ long long model(long long item) const { return models ? models[item] : item; }
    __device__ long long place(const Operand& operand, long long model) const {
        return __ldg((const long long*)batch.locate(operand, model));
    }
};

struct Segment {
    const Rows& rows;
    long long model;
    int length;
    const char *X, *y, *weights, *offset, *column;
    const long long* order;

    // Up to `most` rows of a model, from a place in its arrays.
    __device__ Segment(const Rows& rows, long long model, long long first, long long most)
        : rows(rows), model(model), length(int(max(most, 0ll))), order(rows.order + first) {
        if constexpr (ORDERED) first = 0;
        X = rows.batch.locate(rows.X, model) + first * rows.X.row;
        y = rows.batch.locate(rows.y, model) + first * rows.y.row;
        weights = rows.batch.locate(rows.weights, model) + first * rows.weights.row;
        offset = rows.batch.locate(rows.offset, model) + first * rows.offset.row;
        column = rows.batch.locate(rows.column, model) + first * rows.column.row;
    }

    // Run number `part` of the model that is job number `item`.
    __device__ static Segment of(const Rows& rows, long long item, long long part) {
        const long long model = rows.model(item);
        const long long first = (RAGGED ? rows.place(rows.begin, model) : 0) + part * rows.segment_rows;
        return {rows, model, first, min(rows.segment_rows, (RAGGED ? rows.place(rows.end, model) : rows.n) - first)};
    }

    // How far the teams of a warp must all loop. Every lane of the warp calls.
    __device__ int longest() const { return RAGGED ? Team<1, 32>::greatest(length) : int(rows.segment_rows); }

    __device__ long long row(int i) const { return ORDERED ? __ldg(order + i) : i; }
    __device__ double response(int i) const { return read<YType>(y + row(i) * rows.y.row); }
    __device__ double weight(int i) const {
        return WEIGHTED ? read<WeightType>(weights + row(i) * rows.weights.row) : 1;
    }
    __device__ double known(int i) const {
        return HAS_OFFSET ? read<OffsetType>(offset + row(i) * rows.offset.row) : 0;
    }
    __device__ double target(int i) const { return HAS_OFFSET ? response(i) - known(i) : response(i); }

    __device__ double stored(int i) const { return read<ColumnType>(column + row(i) * rows.column.row); }
    __device__ double unless_missing(double value) const { return value == rows.missing ? not_a_number() : value; }

    __device__ const char* address(int i, int j) const {
        if constexpr (DENSE) return X + (row(i) * STORED_COLUMNS + j) * sizeof(XType);
        else return X + row(i) * rows.X.row + j * rows.X.column;
    }

    __device__ double entry(int i, int j) const {
        return HAS_COLUMN && j == STORED_COLUMNS ? unless_missing(stored(i)) : read<XType>(address(i, j));
    }

    // RUN adjacent entries of row i, from column j, which is a multiple of RUN.
    template <int RUN>
    __device__ void load_run(double* to, int i, int j) const {
        if constexpr (RUN == 2 && PAIRS_ALIGNED) {
            const XPair pair = __ldg((const XPair*)address(i, j));
            to[0] = widen(pair.x), to[1] = widen(pair.y);
        } else {
#pragma unroll
            for (int k = 0; k < RUN; ++k) to[k] = entry(i, j + k);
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
