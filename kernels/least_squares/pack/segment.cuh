// The CPU's Segment. A pack is PACK jobs, one in each lane of a SIMD vector, and a job is a range of one model's rows.
// Rows are staged (transposed into lanes, in a buffer) a block at a time, just before they are first read, while later
// ones are prefetched. A row that a job lacks is zero in its lane.
#include "least_squares/source.cuh"

constexpr bool KEEPS_ROWS = STAGED_ROWS > 32;
constexpr int BLOCK_ROWS = STORED_COLUMNS <= 8 ? 32 : 16;  // a few thousand bytes of each job

// The buffer, which follows the kernel's scratch. In a kernel that reads its rows twice, a segment of at most
// STAGED_ROWS rows is staged only once.
struct Staged {
    // The address and the length of the rows in X, so that packs which share a design stage it once. They are valid
    // only if shared[-1] is set, which a launch clears.
    Index design, length;
    Real y[STAGED_ROWS], weights[WEIGHTED ? STAGED_ROWS : 1], offset[HAS_OFFSET ? STAGED_ROWS : 1];
    Real X[STAGED_ROWS][STORED_COLUMNS + HAS_COLUMN];
};
static_assert(sizeof(Staged) == STAGED_DOUBLES * sizeof(Real), "the launcher has the wrong size for the staged rows");

struct Segment {
    static constexpr int COLUMNS = STORED_COLUMNS + HAS_COLUMN;
    const Rows& rows;
    Index model;
    Whole length;
    const Address& y = source.y;

    static Segment of(const Rows& rows, Index item, Index part, double* shared) {
        return Segment(Source::of(rows, item, part), shared);
    }

    Segment(const Source& source, double* shared)
        : rows(source.rows), model(source.model), length(source.length), source(source), shared(shared),
          staged(*(Staged*)((Real*)shared + SCRATCH_DOUBLES)), shortest(least_of(length)), most(greatest_of(length)) {
        has_design = KEEPS_ROWS && !ORDERED && shared[-1] && all(staged.design == source.X.starts && staged.length == length);
        shared[-1] = has_design;
    }

    int longest() const { return most; }
    const Segment& if_any(Flag) const { return *this; }
    static constexpr bool can_read(int) { return true; }

    // Fills a tile's columns of X, its responses and its weights, without staging. Returns whether it could: the rows
    // must be contiguous, and every job must have them.
    template <int T, int SLOTS>
    __forceinline__ bool load_whole(int first, Real (&x)[T][SLOTS], Real (&y)[T], Real (&w)[T]) const {
        if constexpr (KEEPS_ROWS || ORDERED || HAS_COLUMN || HAS_OFFSET || DISCOUNTED || T % PACK) return false;
        if (!back_to_back || first + T > shortest) return false;
        const Address X = source.X + first * rows.X.row;
        if (wanted + 32 * rows.X.row < wanted_end) prefetch(-1);
        for (int t = 0; !X.apart && t < T; ++t)
            for (int j = 0; j < COLUMNS; ++j) x[t][j] = widen(__ldg((const XType*)X.of(0) + t * COLUMNS + j));
        constexpr int AT_ONCE = COLUMNS <= 16 ? ceil_div(T * COLUMNS, PACK) : 1;
#pragma clang loop unroll_count(AT_ONCE)
        for (int k = 0; k < T * COLUMNS && X.apart; k += PACK) {
            Real square[PACK];
            read_square<XType>(X, k, square);
            const int t = k / COLUMNS, j = k % COLUMNS;
#pragma clang loop unroll(full)
            for (int i = 0; i < PACK; ++i) {
                if constexpr (COLUMNS < PACK) x[(k + i) / COLUMNS][(k + i) % COLUMNS] = square[i];
                else (&x[t][j])[i + (j + i >= COLUMNS) * (SLOTS - COLUMNS)] = square[i];
            }
        }
        want(X, T);
        stage_vector<YType>(source.y, rows.y.row, first, T, y);
        if (WEIGHTED) stage_vector<WeightType>(source.weights, rows.weights.row, first, T, w);
        return true;
    }

    // Makes sure that a tile of rows from row i on is staged.
    __forceinline__ void stage(int i) const {
        if (i < origin || i >= end) stage_block(i);
    }

    // Prefetches `lines` more cache lines of each job's later rows, or all that are due if `lines` is -1. A burst of
    // prefetches stalls, so a kernel gains by spacing them through its work on a block.
    __forceinline__ void prefetch(int lines) const {
        for (; lines && wanted < wanted_end; --lines, wanted += 64) {
#pragma clang loop unroll(full)
            for (int lane = 0; lane < PACK; ++lane) __builtin_prefetch((const char*)source.X.starts[lane] + wanted);
        }
    }

    Real response(int i) const { return staged.y[i - origin]; }
    Real weight(int i) const { return WEIGHTED ? staged.weights[i - origin] : 1; }
    Real known(int i) const { return HAS_OFFSET ? staged.offset[i - origin] : 0; }
    Real target(int i) const { return HAS_OFFSET ? response(i) - known(i) : response(i); }
    Real entry(int i, int j) const { return staged.X[i - origin][j]; }

    // The T staged rows of X from row i on, in place.
    template <int T>
    const auto& tile(int i) const { return *(const Real(*)[T][COLUMNS])staged.X[i - origin]; }

    template <int RUN>
    __forceinline__ void load_run(Real* to, int i, int j) const {
        for (int k = 0; k < RUN; ++k) to[k] = entry(i, j + k);
    }

  private:
    const Source source;
    double* shared;
    Staged& staged;
    const int shortest, most;
    mutable int origin = 0, end = 0;  // of the rows that are staged
    mutable long long wanted = 0, wanted_end = 0;  // the byte range of X that is still to be prefetched
    bool has_design;
    const bool back_to_back = rows.X.column == sizeof(XType) && rows.X.row == COLUMNS * rows.X.column;
    const long long X_ahead = ahead(source.X, rows.X.row);

    // The prefetch distance in bytes: to the same entries of the next pack, unless they would be evicted before use.
    long long ahead(const Address& at, long long step) const {
        const bool small = at.apart > 0 && most * (COLUMNS + 1) * sizeof(Real) <= 1 << 17;
        return small ? at.apart * PACK : max(2 * BLOCK_ROWS * step, 512ll);
    }

    void want(const Address& X, int count) const {
        if (X.apart >= 0 && X.apart <= rows.X.row) return;  // the jobs share their rows, or overlap
        if (wanted_end != X.offset + X_ahead) wanted = X.offset + X_ahead;
        wanted_end = X.offset + X_ahead + count * rows.X.row;
    }

    template <class Stored>
    __forceinline__ void stage_vector(const Address& at, long long step, int first, int count, Real* to, int stride = 1) const {
        if (count == PACK && stride == 1 && step == sizeof(Stored) && at.apart != step && at.apart)
            return read_square<Stored>(at, first, *(Real(*)[PACK])to, ahead(at, step));
        read_run<Stored>(at + first * step, step, count, to, stride, ahead(at, step));
    }

    // Stages rows that every job has, reading them in storage order.
    void stage_runs(int first, int count) const {
        const int at = first - origin;
        const long long down = rows.X.row, across = rows.X.column;
        const Address X = source.X + first * down;
        if (has_design) {
        } else if (X.apart == 0) {  // the jobs share their rows
            Real* to = staged.X[at];
            for (const char* from = X.of(0); to < staged.X[at + count]; to += COLUMNS, from += down)
                for (int j = 0; j < STORED_COLUMNS; ++j) to[j] = widen(__ldg((const XType*)(from + j * across)));
        } else if (across == sizeof(XType) && down == COLUMNS * across && !HAS_COLUMN) {
            prefetch(-1);
            read_run<XType>(X, across, count * COLUMNS, staged.X[at], 1, 0);
            want(X, count);
        } else if (across == sizeof(XType) && STORED_COLUMNS >= PACK) {
            for (int i = 0; i < count; ++i)
                read_run<XType>(X + i * down, across, STORED_COLUMNS, staged.X[at + i], 1, ahead(X, down));
        } else {
            for (int j = 0; j < STORED_COLUMNS; ++j)
                stage_vector<XType>(source.X + j * across, down, first, count, staged.X[at] + j, COLUMNS);
        }
        stage_vector<YType>(source.y, rows.y.row, first, count, staged.y + at);
        if (WEIGHTED) stage_vector<WeightType>(source.weights, rows.weights.row, first, count, staged.weights + at);
        if (HAS_OFFSET) stage_vector<OffsetType>(source.offset, rows.offset.row, first, count, staged.offset + at);
        if (HAS_COLUMN)
            stage_vector<ColumnType>(source.column, rows.column.row, first, count, staged.X[at] + COLUMNS - 1, COLUMNS);
    }

    // Stages rows that every job has, and takes in one and the same order.
    void stage_in_order(int first, int stop) const {
        for (int i = first, at = first - origin; i < stop; ++i, ++at) {
            const long long row = __ldg((const long long*)source.order.of(0) + i);
            const Address X = source.X + row * rows.X.row;
            if (STORED_COLUMNS >= PACK) read_run<XType>(X, rows.X.column, STORED_COLUMNS, staged.X[at], 1, X_ahead);
            else for (int j = 0; j < STORED_COLUMNS; ++j) staged.X[at][j] = read<XType>(X + j * rows.X.column);
            staged.y[at] = read<YType>(source.y + row * rows.y.row);
            __builtin_prefetch(source.y.of(i % PACK) + ahead(source.y, rows.y.row) + i / PACK * PACK * rows.y.row);
            if (WEIGHTED) staged.weights[at] = read<WeightType>(source.weights + row * rows.weights.row);
            if (HAS_OFFSET) staged.offset[at] = read<OffsetType>(source.offset + row * rows.offset.row);
            if (HAS_COLUMN) staged.X[at][COLUMNS - 1] = read<ColumnType>(source.column + row * rows.column.row);
        }
    }

    // Stages any rows, a job at a time. With ORDERED they are scattered in memory, so each is prefetched a block ahead.
    void stage_by_job(int first, int stop) const {
        // These are copies, which a store cannot be suspected of changing.
        const long long down = rows.X.row, across = rows.X.column, y_step = rows.y.row, weight_step = rows.weights.row;
        const long long offset_step = rows.offset.row, column_step = rows.column.row;
        Staged& to = staged;
        for (int lane = 0; lane < PACK; ++lane) {
            const char *X = source.X.of(lane), *y = source.y.of(lane), *weights = source.weights.of(lane);
            const char *offset = source.offset.of(lane), *column = source.column.of(lane);
            const long long* order = (const long long*)source.order.of(lane);
            const int own = int(length[lane]), last = min(stop, own);
            const auto put = [&](Real& place, double value) { ((double*)&place)[lane] = value; };
            for (int i = first, at = first - origin; i < last; ++i, ++at) {
                if (ORDERED && i + BLOCK_ROWS < own) {
                    const long long later = __ldg(order + i + BLOCK_ROWS);
                    __builtin_prefetch(X + later * down), __builtin_prefetch(y + later * y_step);
                    __builtin_prefetch(X + later * down + (STORED_COLUMNS - 1) * across);
                    if (WEIGHTED) __builtin_prefetch(weights + later * weight_step);
                }
                const long long row = ORDERED ? __ldg(order + i) : i;
                for (int j = 0; j < STORED_COLUMNS; ++j) put(to.X[at][j], __ldg((const XType*)(X + row * down + j * across)));
                put(to.y[at], __ldg((const YType*)(y + row * y_step)));
                if (WEIGHTED) put(to.weights[at], __ldg((const WeightType*)(weights + row * weight_step)));
                if (HAS_OFFSET) put(to.offset[at], __ldg((const OffsetType*)(offset + row * offset_step)));
                if (HAS_COLUMN) put(to.X[at][COLUMNS - 1], __ldg((const ColumnType*)(column + row * column_step)));
            }
        }
    }

    __noinline__ void stage_block(int first) const {
        if (most > STAGED_ROWS || !KEEPS_ROWS) origin = first;
        end = first + BLOCK_ROWS;
        const int stop = min(end, most), common = ORDERED && source.order.apart ? first : max(first, min(end, shortest));
        if constexpr (ORDERED) stage_in_order(first, common);
        else if (common > first) stage_runs(first, common - first);
        const int cleared = max(common, min(end, shortest)), padded = min(end, ceil_div(most, TILE_ROWS) * TILE_ROWS);
        for (int at = cleared - origin; at < padded - origin; ++at) {
            for (int j = 0; j < COLUMNS; ++j) staged.X[at][j] = 0;
            staged.y[at] = staged.weights[WEIGHTED ? at : 0] = staged.offset[HAS_OFFSET ? at : 0] = 0;
        }
        if (common < stop) stage_by_job(common, stop);
        for (int i = first; DISCOUNTED && i < stop; ++i) staged.weights[i - origin] *= source.discount(i);
        for (int i = first; HAS_COLUMN && i < stop; ++i) {
            Real& value = staged.X[i - origin][COLUMNS - 1];
            value = i < length ? source.unless_missing(value) : 0;
        }
        if (end >= most && most <= STAGED_ROWS) shared[-1] = 1, staged.design = source.X.starts, staged.length = length;
    }
};
