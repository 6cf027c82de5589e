// The whole iteration in one launch, for models of one segment. A warp leaves as soon as its own models are done, and
// their rows stay in cache from one pass to the next. The steps are those of the separate kernels.
#include "glm/accumulate.cuh"
#include "glm/advance.cuh"
#include "common/scratch.cuh"

static_assert(IN_SHARED, "where shared memory is short, the separate kernels serve");

struct Workspace {
    Accumulator accumulator;
    Iterate iterate;
    Factor factor;
    union {
        Advancer advancer;
        RowTile tile;
    };

    // Runs one pass for the warp's models that are in this phase. Returns whether there were any.
    template <int PHASE>
    __device__ __forceinline__ bool run_phase(const Segment& segment, const IrlsControl& control, bool stores) {
        const Flag due = stores && is_due(iterate.state, PHASE);
        if (!IrlsTeam::anyone(due)) return false;
        RowPass<PHASE>{{iterate, factor}}.template sum<IrlsTeam>(segment.if_any(due), accumulator, tile, true);
        advancer.advance<IrlsTeam, PHASE>(accumulator, iterate, factor, control, due);
        return true;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    irls(const __grid_constant__ Rows rows, const Solution solution, const Uniform<IrlsControl> given) {
    const IrlsControl control = given;
    const Job<IrlsTeam> job(blockIdx.x, rows.count);
    const Segment segment = Segment::of(rows, job.index, 0, shared);
    Workspace& work = scratch<IrlsTeam, Workspace>(shared);
    IrlsTeam::copy(work.iterate, iterate_of(solution, segment.model));
    if constexpr (PRECONDITIONED) IrlsTeam::copy(work.factor, solution.factor(segment.model));
    else IrlsTeam::clear(work.factor);
    IrlsTeam::sync();
    work.run_phase<START>(segment, control, job.stores);
    // Models that share a warp wait to make their final pass together, which costs less than the warp making it twice.
    while (work.run_phase<STEP>(segment, control, job.stores) ||
           work.run_phase<FINAL>(segment, control, job.stores)) {}
    if (!job.stores) return;
    IrlsTeam::copy(iterate_of(solution, segment.model), work.iterate);
    IrlsTeam::copy(solution.factor(segment.model), work.factor);
    store_results<IrlsTeam>(solution, segment.model, work.iterate, work.factor);
}
