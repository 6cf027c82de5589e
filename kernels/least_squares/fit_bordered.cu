// Fits each model from the `known` Gram matrix of the shared columns, bordered by the model's own Projection.
//
// With `downdates`, `omitted` has the Gram matrix of the rows in which the model's own column is missing, and that is
// subtracted. Its rounding errors stay behind, so a model that loses most of a column gets the status RETRY.
#include "least_squares/projection.cuh"
#include "least_squares/from_cross.cuh"
#include "common/scratch.cuh"

struct Workspace : CrossFit {
    ProjectionInTwo own, spare;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fit_bordered(Records<const ProjectionInTwo> projections, long long segments, const double* __restrict__ known,
                 Records<const Cross> omitted, long long downdates, const long long* models, long long count,
                 const Solution solution, const Settings settings, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    Workspace& work = scratch<SolveTeam, Workspace>(shared, overflow, blockIdx.x);
    add_segments<SolveTeam>(projections, job.index, segments, work.own, work.spare);
    Cross &cross = work.cross, &lost = work.cholesky.R;
    if (downdates) SolveTeam::copy(lost, omitted[job.index]);
    SolveTeam::sync();

    Real doubts = 0;
    for (int i = 0; i < Q; ++i) {
        for (int j = i + SolveTeam::lane(); j < Q; j += SolveTeam::SIZE) {
            const int place = row_start(Q, i) + j;
            const Pair whole = bordered_entry(work.own, known, i, j);
            cross.hi[place] = whole.hi, cross.lo[place] = whole.lo;
            if (!downdates) continue;
            add_to_entry(cross, place, {-lost.hi[place], -lost.lo[place]});
            if (i == j) doubts += one_if(!(cross.hi[place] >= LEAST_KEPT * whole.hi));
        }
    }
    const Projection& own = work.own.parts[0];
    Triangle& tallies = (Triangle&)cross.hi;
    if (SolveTeam::lane() == 0) {
        const Triangle& of_lost = (Triangle&)lost.hi;
        tallies.nobs = known[ENTRIES] - own.gaps;
        tallies.log_weights = known[ENTRIES + 1] - (downdates ? of_lost.log_weights : Real(0.0));
        tallies.invalid = known[ENTRIES + 2] + one_if(isnan(own.magnitude));
        tallies.tiny = known[ENTRIES + 3] + one_if(own.magnitude > 0 && own.products[OWN] == 0);
    }
    // The sum of magnitudes can overflow without an infinite entry, and the rows will tell which it was.
    doubts = SolveTeam::sum(doubts) + known[ENTRIES + 2];
    const Flag doubtful = own.magnitude == infinity() || (own.gaps > 0 && doubts > 0);
    SolveTeam::sync();
    work.fit<SolveTeam>(solution, whole_at(models, job.index), settings, 0, job.stores, doubtful);
}
