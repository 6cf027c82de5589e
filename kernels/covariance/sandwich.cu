// The meat of each segment: the sum of the outer products of its rows' score vectors. If the launch `finishes`, each
// segment is a whole model, whose covariance goes to `result`. If not, the meats go to `meats`.
#include "covariance/scores.cuh"
#include "covariance/finish.cuh"
#include "common/scratch.cuh"

// Adds the outer product of `factor[t] * vectors[t]` to the packed triangle M, for each t. A lane holds one column of
// the vectors. Alone, it walks along that row of M, which vectorises. In a team it walks down that column of M, so
// that the lanes touch adjacent entries.
template <class Team, int T, int WIDTH>
__device__ __forceinline__ void add_outer_products(Real* __restrict__ M, const Real (&vectors)[T][WIDTH],
                                                   const Real (&factor)[T], const Segment& segment) {
    for (int j = Team::lane(); j < P; j += Team::SIZE) {
        segment.prefetch(T / 8);
        Real held[T];
#pragma unroll
        for (int t = 0; t < T; ++t) held[t] = factor[t] * vectors[t][j] * factor[t];  // factor^2 may be out of range
        const int begin = Team::ALONE ? j : 0, end = Team::ALONE ? P : j + 1;
        IN_VECTORS
        for (int k = begin; k < end; ++k) {
            Real parts[2] = {};  // two independent chains of additions
#pragma unroll
            for (int t = 0; t < T; ++t) parts[t % 2] += held[t] * vectors[t][k];
            M[Team::ALONE ? row_start(Q, j) + k : row_start(Q, k) + j] += parts[0] + parts[1];
        }
    }
}

struct Workspace {
    ScoreTile<SandwichTeam> scores;
    Meat meat;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sandwich(const __grid_constant__ Rows rows, const __grid_constant__ Fitted fitted, const Covariance result,
             Records<Triangle> meats, long long finishes, double* overflow) {
    const Job<SandwichTeam> job(blockIdx.x, rows.count * rows.segments);
    const Index item = finishes ? job.index : job.index / rows.segments;
    const Segment segment = Segment::of(rows, item, job.index - item * rows.segments, shared);
    auto& [scores, meat] = scratch<SandwichTeam, Workspace>(shared, overflow, blockIdx.x);
    scores.start(fitted, segment.model);
    SandwichTeam::clear(meat.sum);
    for (int first = 0, end = segment.longest(); first < end; first += TILE_ROWS) {
        scores.take(segment, first, fitted.power);
        add_outer_products<SandwichTeam>(meat.sum.entries, scores.z, scores.score, segment);
    }
    SandwichTeam::sync();
    if (finishes) meat.finish<SandwichTeam>(scores.root, fitted, segment.model, result, job.stores);
    else if (job.stores) SandwichTeam::copy(meats[job.index], meat.sum);
}
