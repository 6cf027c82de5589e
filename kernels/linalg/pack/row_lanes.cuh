// Access to PACK consecutive rows of an array, one in each SIMD lane. ../row_lanes.cuh describes the names. If the
// array has fewer rows than that, the spare lanes repeat its last.

template <class Stored>
struct RowLanes {
    static constexpr int AHEAD = 64;  // the distance of prefetches, in rows; chosen by timing
    long long step, last;
    __forceinline__ RowLanes(const Operand& array, long long n) : step(array.row), last(min(n, (long long)PACK) - 1) {}

    __forceinline__ bool adjacent() const { return step == sizeof(Stored) && last == PACK - 1; }
    __forceinline__ const char* row(const char* at, long long lane) const { return at + min(lane, last) * step; }
    __forceinline__ Real gather(const char* at) const {
        return by_lane<Real>([&](int lane) { return widen(__ldg((const Stored*)row(at, lane))); });
    }
    __forceinline__ Real get(const char* at) const {
        if (step == 0) return widen(__ldg((const Stored*)at));
        return adjacent() ? read_adjacent<Stored>(at) : gather(at);
    }
    __forceinline__ void prefetch(const char* at) const { __builtin_prefetch(at + 4 * AHEAD * step, 0, 2); }

    // Chooses how to load once, outside the loops of `body`.
    template <int T, int PANEL, class Body>
    __forceinline__ void with_columns(const char* (&starts)[T], long long column_step, int width,
                                      Real (&panel)[T][PANEL], Body body) const {
        if (adjacent()) return body([&](int t, int k) { return read_adjacent<Stored>(starts[t] + k * column_step); });
        stage(*this, starts, T, column_step, width, panel[0], PANEL);
        body([&](int t, int k) { return panel[t][k]; });
    }

  private:
    // Copies `width` columns of `count` vectors of rows into lanes. Contiguous rows are loaded a square at a time and
    // transposed. Inlined, its many addresses would crowd out the registers of the callers' loops.
    __noinline__ static void stage(RowLanes rows, const char** starts, int count, long long column_step, int width,
                                   Real* to, int stride) {
        for (int t = 0; t < count; ++t, to += stride) {
            int k = 0;
            for (; column_step == sizeof(Stored) && width >= PACK && width - k > PACK / 4; k += PACK) {
                const int first = min(k, width - PACK);  // the last square overlaps the one before
                Real square[PACK];
#pragma clang loop unroll(full)
                for (int lane = 0; lane < PACK; ++lane) {
                    const char* from = rows.row(starts[t] + first * sizeof(Stored), lane);
                    square[lane] = read_adjacent<Stored>(from);
                    __builtin_prefetch(from + AHEAD * rows.step, 0, 2);
                }
                transpose(square);
                memcpy(to + first, square, sizeof square);
            }
#pragma clang loop unroll(disable)
            for (; k < width; ++k) to[k] = rows.gather(starts[t] + k * column_step);
        }
    }
};

__forceinline__ void put_rows(double* at, long long n, Real values) {
    if (n >= PACK) return (void)memcpy(at, &values, sizeof values);
    for (int lane = 0; lane < PACK; ++lane)
        if (lane < n) at[lane] = values[lane];
}
