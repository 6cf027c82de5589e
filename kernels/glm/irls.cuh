// The state of a batch of generalised linear models. "traced.h" holds the family, the link and the decisions.
#include "least_squares/solution.cuh"
#include "traced.h"

// The `iterate` record of IrlsSchemas, in gpuaurora/_glm/state.py.
struct Iterate {
    Real point[P], point_low[P], base[P], base_low[P], step[P], null[P], diverges[P];  // point = base + step
    IrlsState state;
};

// The sums of one pass over the rows. The packed triangle holds X'WX, with the score and X'W1 as its last columns;
// `low` has the low parts of the compensated score.
struct Accumulator {
    Triangle triangle;
    Real low[P], totals[MOST_TOTALS];
};

// The sums that each phase takes from a row, and the decision that follows. USED has a bit for each sum that
// this family and method do not leave at zero.
template <int PHASE> struct PhaseOf;
template <> struct PhaseOf<START> {
    using Sums = StartSums;
    static constexpr unsigned USED = START_USED;
    template <class... A> __device__ __forceinline__ static auto row(const A&... a) { return start_row(a...); }
    template <class... A> __device__ static Decision decide(const A&... a) { return after_start(a...); }
};
template <> struct PhaseOf<STEP> {
    using Sums = StepSums;
    static constexpr unsigned USED = STEP_USED;
    template <class... A> __device__ __forceinline__ static auto row(const A&... a) { return step_row(a...); }
    template <class... A> __device__ static Decision decide(const A&... a) { return after_step(a...); }
};
template <> struct PhaseOf<FINAL> {
    using Sums = FinalSums;
    static constexpr unsigned USED = FINAL_USED;
    template <class... A> __device__ __forceinline__ static auto row(const A&... a) { return final_row(a...); }
    template <class... A> __device__ static Decision decide(const A&... a) { return after_final(a...); }
};

// A struct of doubles, read or written as an array. Copies by bytes keep it in registers.
template <class Struct>
struct Fields {
    static constexpr int COUNT = FIELDS_OF<Struct>;
    Real at[COUNT];
    __device__ static Fields of(const Struct& value) {
        Fields fields;
        memcpy(&fields, &value, sizeof value);
        return fields;
    }
    __device__ Struct whole() const {
        Struct value;
        memcpy(&value, this, sizeof value);
        return value;
    }
};

__device__ inline decltype(auto) iterate_of(const Solution& solution, Index index) {
    return Records<Iterate>(solution.estimates)[index];
}

// Whether a model's next pass is of this phase, and is preconditioned just if this kernel is.
__device__ inline Flag is_due(const IrlsState& state, int phase) {
    return state.phase == phase && state.preconditioned == PRECONDITIONED;
}
