// The rows of a pack of segments, staged in lanes. Rows are staged a block at a time, just before they are first read,
// so that memory works on later ones meanwhile. A row that a job lacks is zero in its lane.
#include "source.cuh"

constexpr int BLOCK_ROWS = STORED_COLUMNS <= 8 ? 32 : 16;  // a few thousand bytes of each job

// A kernel that reads rows again keeps STAGED_ROWS of them, if that is all. This follows its scratch.
struct Staged {
    // Whose rows X holds, so that packs which share a design stage it once. Stale unless the word before the thread's
    // memory is set, which a launch clears.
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
        has_design = !ORDERED && shared[-1] && all(staged.design == source.X.starts && staged.length == length);
        shared[-1] = has_design;
    }

    int longest() const { return most; }
    const Segment& if_any(Flag) const { return *this; }
    static constexpr bool can_read(int) { return true; }

    // Makes the block of rows that holds row i ready.
    __forceinline__ void stage(int i) const {
        if (i < origin || i >= end) stage_block(i / BLOCK_ROWS * BLOCK_ROWS);
    }

    // Sends for so many more lines of each job's later rows. Memory takes its time over a burst of such requests, so a
    // kernel gains by spreading them through its work on a block.
    __forceinline__ void prefetch(int lines) const {
        for (; lines && wanted < wanted_end; --lines, wanted += 64) {
#pragma clang loop unroll(full)
            for (int lane = 0; lane < PACK; ++lane) __builtin_prefetch((const char*)source.X.starts[lane] + wanted, 0, 2);
        }
    }

    Real response(int i) const { return staged.y[i - origin]; }
    Real weight(int i) const { return WEIGHTED ? staged.weights[i - origin] : 1; }
    Real known(int i) const { return HAS_OFFSET ? staged.offset[i - origin] : 0; }
    Real target(int i) const { return HAS_OFFSET ? response(i) - known(i) : response(i); }
    Real entry(int i, int j) const { return staged.X[i - origin][j]; }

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
    mutable long long wanted = 0, wanted_end = 0;  // the bytes of X that are still to be sent for
    bool has_design;

    // How far on to send for an array's entries: to the same ones of the next pack, unless the cache would lose them.
    long long ahead(const Address& at, long long step) const {
        const bool small = at.apart > 0 && at.apart * PACK <= 1 << 17;
        return small ? at.apart * PACK : max(2 * BLOCK_ROWS * step, 512ll);
    }

    template <class Stored>
    void stage_vector(const Address& at, long long step, int first, int count, Real* to, int stride = 1) const {
        read_run<Stored>(at + first * step, step, count, to, stride, ahead(at, step));
    }

    // Rows that every job has, in the order that they are stored in.
    void stage_runs(int first, int count) const {
        const int at = first - origin;
        const long long down = rows.X.row, across = rows.X.column;
        const Address X = source.X + first * down;
        if (has_design) {
        } else if (across == sizeof(XType) && down == COLUMNS * across && !HAS_COLUMN) {
            prefetch(-1);
            read_run<XType>(X, across, count * COLUMNS, staged.X[at], 1, 0);
            if (X.apart < 0 || X.apart > down) wanted = X.offset + ahead(X, down), wanted_end = wanted + count * down;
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
        if (!HAS_COLUMN) return;
        stage_vector<ColumnType>(source.column, rows.column.row, first, count, staged.X[at] + COLUMNS - 1, COLUMNS);
        for (int i = at; i < at + count; ++i) staged.X[i][COLUMNS - 1] = source.unless_missing(staged.X[i][COLUMNS - 1]);
    }

    // Any row. A job that lacks it reads that of a job that has it, and then clears its lane.
    void stage_row(int i) const {
        const Flag inside = i < length;
        const int donor = greatest_of(inside & places()), at = i - origin;
        const Index row = source.row(i), later = ORDERED ? source.row(i + BLOCK_ROWS) : row;
        const auto place = [&](const Address& start, long long step) {
            const Index own = start.starts + start.offset + row * step;
            for (int lane = 0; ORDERED && lane < PACK; ++lane) __builtin_prefetch(start.of(lane) + later[lane] * step);
            return Address(inside ? own : own[donor]);
        };
        read_run<XType>(place(source.X, rows.X.row), rows.X.column, STORED_COLUMNS, staged.X[at], 1, 0);
        if (HAS_COLUMN)
            staged.X[at][COLUMNS - 1] = source.unless_missing(read<ColumnType>(place(source.column, rows.column.row)));
        for (int j = 0; i >= shortest && j < COLUMNS; ++j) staged.X[at][j] = inside ? staged.X[at][j] : 0;
        staged.y[at] = inside ? read<YType>(place(source.y, rows.y.row)) : 0;
        if (WEIGHTED) staged.weights[at] = inside ? read<WeightType>(place(source.weights, rows.weights.row)) : 0;
        if (HAS_OFFSET) staged.offset[at] = inside ? read<OffsetType>(place(source.offset, rows.offset.row)) : 0;
    }

    __noinline__ void stage_block(int first) const {
        if (most > STAGED_ROWS) origin = first;
        end = first + BLOCK_ROWS;
        int i = ORDERED ? first : max(first, min(end, shortest));
        if (i > first) stage_runs(first, i - first);
        for (; i < min(end, most); ++i) stage_row(i);
        for (i -= origin; i < min(end, ceil_div(most, TILE_ROWS) * TILE_ROWS) - origin; ++i) {
            for (int j = 0; j < COLUMNS; ++j) staged.X[i][j] = 0;
            staged.y[i] = staged.weights[WEIGHTED ? i : 0] = staged.offset[HAS_OFFSET ? i : 0] = 0;
        }
        if (end >= most && most <= STAGED_ROWS) shared[-1] = 1, staged.design = source.X.starts, staged.length = length;
    }
};
