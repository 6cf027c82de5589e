// Access to the PACK consecutive rows of an array that a thread holds in a Real. Here that is one row. On the CPU it is
// a row in each SIMD lane: see pack/row_lanes.cuh, which has the same names.

template <class Stored>
struct RowLanes {
    __device__ RowLanes(const Operand&, long long) {}

    // The rows' entries in one column, given the address of the first.
    __device__ Real get(const char* at) const { return read<Stored>(at); }

    // Asks the cache for rows some way past `at`.
    __device__ void prefetch(const char*) const {}

    // Calls `body(entry)`, where `entry(t, k)` is `get` of column k from `starts[t]` on. `panel` is its buffer.
    template <int T, int PANEL, class Body>
    __device__ void with_columns(const char* (&starts)[T], long long column_step, int, Real (&)[T][PANEL],
                                 Body body) const {
        body([&](int t, int k) { return get(starts[t] + k * column_step); });
    }
};

// Stores a value for each row, in an array of `n` contiguous rows.
__device__ inline void put_rows(double* at, long long, Real values) { *at = values; }
