// One pass over each segment of the rows of tall models. `searches` has a record for each model of the launch.
#include "curves/linearise.cuh"

struct Workspace {
    Search search;
    Linear sums;
    Real common[COMMON];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    linearise(const __grid_constant__ Rows rows, Records<Search> searches, const __grid_constant__ Numbers numbers,
              Records<Linear> parts, double* overflow) {
    const Job<CurveTeam> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    Workspace& work = scratch<CurveTeam, Workspace>(shared, overflow, blockIdx.x);
    CurveTeam::copy(work.search, searches[job.index / rows.segments]);
    CurveTeam::sync();
    linearise_rows<CurveTeam>(segment, work.search, numbers, work.sums, work.common);
    if (job.stores) CurveTeam::copy(parts[job.index], work.sums);
}
