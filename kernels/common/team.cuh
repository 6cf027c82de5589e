// A team is the group of threads that works on one model, or on one segment of its rows.
#include "common/real.cuh"

#ifndef ANY_ORDER  // see host/cuda.h
#define ANY_ORDER
#define IN_VECTORS
#define OUT_OF_LINE_ON_HOST __forceinline__
#endif

constexpr int WARP = ON_HOST ? PACK : 32;  // how many one-lane jobs run in lockstep
constexpr unsigned WHOLE_WARP = 0xffffffffu;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000ll); }
__device__ inline double infinity() { return __longlong_as_double(0x7ff0000000000000ll); }

template <class T, class Value>
__device__ __forceinline__ void set(Flag when, T& place, Value value) {
    if constexpr (PACK > 1) place = blended(when, T(value), place);
    else if (any(when)) place = value;
}

// The doubles that a struct of Reals has for each job.
template <class Record>
constexpr int FIELDS_OF = sizeof(Record) / sizeof(Real);

// ROW_LANES x COLUMN_LANES threads: a power of two up to a warp, or else a whole block of whole warps.
//
// Every thread of the warp (of the block, for a block team) must reach each collective, so teams that share a warp
// loop alike and a team with no work repeats its neighbour's. Reductions leave the same bits in every lane, and
// their order is fixed.
template <int ROW_LANES, int COLUMN_LANES, bool ROWS_ADJACENT = false>
struct Team {
    static constexpr int ROWS = ROW_LANES, COLUMNS = COLUMN_LANES, SIZE = ROWS * COLUMNS;
    static constexpr bool BLOCK = SIZE > 32, ALONE = SIZE == 1;

    __device__ static int lane() { return threadIdx.x % SIZE; }
    __device__ static int row() { return ROWS_ADJACENT ? lane() % ROWS : lane() / COLUMNS; }
    __device__ static int column() { return ROWS_ADJACENT ? lane() / ROWS : lane() % COLUMNS; }
    __device__ static int in_block() { return threadIdx.x / SIZE; }
    __device__ static long long in_grid(long long block) { return block * (blockDim.x / SIZE) + in_block(); }

    __device__ static void sync() {
        if constexpr (BLOCK) __syncthreads();
        else __syncwarp();
    }

    // Whether this team, or one that shares its collectives, wants to take a branch.
    __device__ static bool anyone(Flag wants) {
        if constexpr (BLOCK) return __syncthreads_or(any(wants));
        else return __any_sync(WHOLE_WARP, any(wants));
    }

    // Combines lanes whose numbers differ by multiples of FROM, within aligned groups of TO lanes.
    template <int FROM, int TO, class T, class Combine>
    __device__ static T reduce(T value, Combine combine) {
#pragma unroll
        for (int distance = FROM; distance < TO && distance < 32; distance *= 2)
            value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
        if constexpr (TO > 32 && FROM < TO) {
            static_assert(FROM == 1 && TO == SIZE, "across warps, only the whole team reduces");
            __shared__ T partial[SIZE / 32];
            __syncthreads();
            if (lane() % 32 == 0) partial[lane() / 32] = value;
            __syncthreads();
            value = partial[0];
            for (int warp = 1; warp < SIZE / 32; ++warp) value = combine(value, partial[warp]);
        }
        return value;
    }

    static constexpr int ROW_STEP = ROWS_ADJACENT ? 1 : COLUMNS, COLUMN_STEP = ROWS_ADJACENT ? ROWS : 1;

    template <class T, class Combine>
    __device__ static T over_columns(T value, Combine combine) {
        return reduce<COLUMN_STEP, COLUMN_STEP * COLUMNS>(value, combine);
    }
    template <class T, class Combine>
    __device__ static T over_rows(T value, Combine combine) {
        return reduce<ROW_STEP, ROW_STEP * ROWS>(value, combine);
    }

    struct Plus {
        template <class T> __device__ T operator()(T a, T b) const { return a + b; }
    };
    struct Lesser {
        template <class T> __device__ T operator()(T a, T b) const { return b < a ? b : a; }
    };
    struct Greater {
        template <class T> __device__ T operator()(T a, T b) const { return b > a ? b : a; }
    };

    template <class T> __device__ static T sum(T value) { return reduce<1, SIZE>(value, Plus()); }
    template <class T> __device__ static T sum_rows(T value) { return over_rows(value, Plus()); }
    template <class T> __device__ static T sum_columns(T value) { return over_columns(value, Plus()); }
    template <class T> __device__ static T least(T value) { return reduce<1, SIZE>(value, Lesser()); }
    template <class T> __device__ static T greatest(T value) { return reduce<1, SIZE>(value, Greater()); }

    // Copies a record. The caller synchronises before and after.
    template <class To, class From>
    __device__ static void copy(To&& to, const From& from) {
        if constexpr (ALONE) assign(to, from);
        else for (int i = lane(); i < FIELDS_OF<From>; i += SIZE) ((Real*)&to)[i] = ((const Real*)&from)[i];
    }

    template <class Record>
    __device__ static void clear(Record& record) {
        for (int i = lane(); i < FIELDS_OF<Record>; i += SIZE) ((Real*)&record)[i] = 0;
    }
};

// A team's index among `count` jobs. Teams past the end repeat the last job, and must not store. On the CPU, SIMD lanes
// past the end also repeat it, and store the same result again.
template <class Team>
struct Job {
    Index index;
    bool stores;
    __device__ Job(long long block, long long count)
        : index(Team::in_grid(block) * PACK + places()), stores(any(index < count)) {
        set(index >= count, index, count - 1);
    }
};
