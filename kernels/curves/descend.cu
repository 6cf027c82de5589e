// The whole search in one launch, for models of one segment. A warp leaves when its models are done, or after `passes`.
#include "curves/linearise.cuh"
#include "curves/step.cuh"

struct Workspace {
    Search search;
    Linear trial;
    Common common;
    Stepper stepper;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    descend(const __grid_constant__ Rows rows, Records<Search> searches, const Uniform<Numbers> numbers,
            const Uniform<Control> given, long long passes, double* overflow) {
    const Control control = given;
    const Job<CurveTeam> job(blockIdx.x, rows.count);
    const Segment segment = Segment::of(rows, job.index, 0, shared);
    Workspace& work = scratch<CurveTeam, Workspace>(shared, overflow, blockIdx.x);
    CurveTeam::copy(work.search, searches[segment.model]);
    CurveTeam::sync();
    if (CurveTeam::anyone(work.search.progress.passes == 0)) sum_data<CurveTeam>(segment, work.search.linear.data);
    CurveTeam::sync();
    for (; passes > 0; --passes) {
        const Flag going = job.stores && work.search.progress.is_done == 0;
        if (!CurveTeam::anyone(going)) break;
        linearise_rows<CurveTeam, true>(segment.if_any(going), work.search, numbers, work.trial, work.common);
        if (CurveTeam::lane() == 0)
            only_for(going, work.search, [&] { work.stepper.advance(work.search, work.trial, control, going); });
        CurveTeam::sync();
    }
    if (job.stores) CurveTeam::copy(searches[segment.model], work.search);
}
