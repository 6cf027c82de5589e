// Access to PACK consecutive rows of an array, one in each SIMD lane. ../row_lanes.cuh describes the names. If the array
// has fewer rows than that, the spare lanes repeat its last.

template <class Stored>
struct RowLanes {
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

    // Chooses how to load once, outside the loops of `body`.
    template <int T, int PANEL, class Body>
    __forceinline__ void with_columns(const char* (&starts)[T], long long column_step, int width, Real (&panel)[T][PANEL],
                                      Body body) const {
        if (adjacent()) return body([&](int t, int k) { return read_adjacent<Stored>(starts[t] + k * column_step); });
        for (int t = 0; t < T; ++t) stage(starts[t], column_step, width, panel[t]);
        body([&](int t, int k) { return panel[t][k]; });
    }

  private:
    // Copies `width` columns into lanes. Contiguous rows are loaded as vectors and transposed, a square at a time.
    __forceinline__ void stage(const char* at, long long column_step, int width, Real* to) const {
        int k = 0;
        for (; column_step == sizeof(Stored) && width >= PACK && width - k > PACK / 4; k += PACK) {
            const int first = min(k, width - PACK);  // the last square overlaps the one before
            Real square[PACK];
#pragma clang loop unroll(full)
            for (int lane = 0; lane < PACK; ++lane) {
                const char* from = row(at, lane) + first * sizeof(Stored);
                square[lane] = read_adjacent<Stored>(from);
                __builtin_prefetch(from + 32 * step, 0, 2);
            }
            transpose(square);
            memcpy(to + first, square, sizeof square);
        }
#pragma clang loop unroll(disable)
        for (; k < width; ++k) to[k] = gather(at + k * column_step);
    }
};

__forceinline__ void put_rows(double* at, long long n, Real values) {
    if (n >= PACK) return (void)memcpy(at, &values, sizeof values);
    for (int lane = 0; lane < PACK; ++lane)
        if (lane < n) at[lane] = values[lane];
}
