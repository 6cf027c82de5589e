// One pass over each segment of the rows of tall models. `searches` has a record for each model of the launch.
#include "curves/linearise.cuh"

struct Workspace {
    Search search;
    Linear sums;
    Common common;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    linearise(const __grid_constant__ Rows rows, Records<Search> searches, const Uniform<Numbers> numbers,
              Records<Linear> parts, double* overflow) {
    const Job<CurveTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    Workspace& work = scratch<CurveTeam, Workspace>(shared, overflow, blockIdx.x);
    CurveTeam::copy(work.search, searches[job.index / rows.segments]);
    CurveTeam::sync();
    if (CurveTeam::anyone(work.search.progress.passes == 0)) sum_data<CurveTeam>(segment, work.sums.data);
    else CurveTeam::clear(work.sums.data);
    linearise_rows<CurveTeam, false>(segment, work.search, numbers, work.sums, work.common);
    if (job.stores) CurveTeam::copy(parts[job.index], work.sums);
}
