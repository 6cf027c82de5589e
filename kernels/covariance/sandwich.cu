// The meat of each segment: the sum of the outer products of its rows' score vectors, or if the errors are DEPENDENT,
// of totals of them. If the launch `finishes`, each segment is a whole model, whose covariance goes to `result`. If not,
// the meats go to `meats`.
#include "covariance/totals.cuh"
#include "covariance/finish.cuh"
#include "common/scratch.cuh"

struct Workspace {
    ScoreTile<SandwichTeam> scores;
    Meat meat;
    TotalsScratch sums;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sandwich(const __grid_constant__ Rows rows, const __grid_constant__ Fitted fitted, const Covariance result,
             Records<Triangle> meats, long long finishes, const __grid_constant__ Dependence dependence, double* overflow) {
    const Job<SandwichTeam> job(blockIdx.x, rows.count * rows.segments);
    const Index item = finishes ? job.index : job.index / rows.segments, part = job.index - item * rows.segments;
    const Segment segment = Segment::of(rows, item, part, shared);
    auto& [scores, meat, sums] = scratch<SandwichTeam, Workspace>(shared, overflow, blockIdx.x);
    scores.start(fitted, segment.model);
    SandwichTeam::clear(meat.sum);
    const int end = segment.longest();
    if constexpr (DEPENDENT) {
        Totals<SandwichTeam> totals(dependence, segment, sums, job, part);
        for (int first = 0; first < end + dependence.reach; first += TILE_ROWS)
            totals.add(scores, first, first < end, meat.sum.entries);
        totals.finish();
        if (SandwichTeam::lane() == 0) meat.sum.nobs = totals.clusters;
    } else {
        for (int first = 0; first < end; first += TILE_ROWS) {
            scores.take(segment, first, fitted.power);
            add_outer_products<SandwichTeam, P, Q>(meat.sum.entries, scores.z, scores.score, segment);
        }
    }
    SandwichTeam::sync();
    if (finishes) meat.finish<SandwichTeam>(scores.root, fitted, segment.model, result, job.stores);
    else if (job.stores) SandwichTeam::copy(meats[job.index], meat.sum);
}
