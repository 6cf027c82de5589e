// A team's working memory. The launcher sets its size, SCRATCH_DOUBLES, and whether it is in shared memory, IN_SHARED.
#include "config.h"

extern __shared__ double shared[];

// The team's own Record: in dynamic shared memory, or in `overflow`, which has one for every team of the grid.
// Records lie an odd number of doubles apart, so that teams use different banks.
template <class Team, class Record>
__device__ Record& scratch(double* shared, double* overflow = nullptr, long long block = 0) {
    static_assert(FIELDS_OF<Record> == SCRATCH_DOUBLES, "the launcher has the wrong size for this scratch");
    constexpr long long DOUBLES = SCRATCH_DOUBLES | 1;
    if constexpr (IN_SHARED) return *(Record*)(shared + Team::in_block() * int(DOUBLES));
    else return *(Record*)(overflow + Team::in_grid(block) * DOUBLES);
}
