// The Sweep of each segment, at the trial point.
#include "sweep.cuh"
#include "scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) sweep(const __grid_constant__ Rows rows, const Solution solution,
                                                            const Limits limits, Sweep* sweeps, double* overflow) {
    const Job<SweepTeam> job(rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments);
    Sweeper<PHASE>{iterate_of(solution, segment.model), solution.factor(segment.model), limits}.sum<SweepTeam>(
        segment, sweeps[job.index], scratch<SweepTeam, RowTile>(overflow), job.stores);
}
