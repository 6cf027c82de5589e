// The Cholesky factor of each Cross, in two doubles, rounded to the Triangle that a fold would give.
#include "cross.cuh"
#include "rules.h"
#include "scratch.cuh"

struct Workspace {
    Cross cross;
    Real original[Q];
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    factor_cross(Records<const Cross> crosses, long long count, Records<Triangle> triangles, double* overflow) {
    const Job<SolveTeam> job(blockIdx.x, count);
    Workspace& work = scratch<SolveTeam, Workspace>(shared, overflow, blockIdx.x);
    Cross& R = work.cross;
    SolveTeam::copy(R, crosses[job.index]);
    SolveTeam::sync();
    for (int j = SolveTeam::lane(); j < Q; j += SolveTeam::SIZE) work.original[j] = entry_of(R, j, j).hi;
    SolveTeam::sync();
    const auto store = [&](int i, int j, Pair value) {
        R.hi[row_start(Q, i) + j] = value.hi, R.lo[row_start(Q, i) + j] = value.lo;
    };
#pragma unroll 1
    for (int k = 0; k < Q; ++k) {
        const int end = k < P ? Q : k + 1;  // of the last two columns, only the norms of the remainders are kept
        for (int j = k + SolveTeam::lane(); j < end; j += SolveTeam::SIZE) {
            const Pair own = entry_of(R, k, j);
            TwoDoubleSum left = {own.hi, own.lo};
#pragma unroll 2
            for (int i = 0, at = 0; i < min(k, P); at += Q - ++i)
                add_pair_product(left, {-R.hi[at + k], -R.lo[at + k]}, {R.hi[at + j], R.lo[at + j]});
            store(k, j, two_sum(left.hi, left.lo));
        }
        SolveTeam::sync();
        // One Newton step takes the reciprocal root to two doubles.
        const Pair pivot = entry_of(R, k, k), rough = {rsqrt(pivot.hi), 0};
        const Pair square = pair_product(pair_product(pivot, rough), rough);
        const Pair scale = {rough.hi, rough.hi * (__dsub_rn(1, square.hi) - square.lo) / 2};
        const Flag vanishes = isfinite(work.original[k]) && resolved_square(pivot.hi, sqrt(work.original[k]) / 4) == 0;
        SolveTeam::sync();
        for (int j = k + SolveTeam::lane(); j < end; j += SolveTeam::SIZE) {
            const Pair entry = pair_product(entry_of(R, k, j), scale);
            store(k, j, {vanishes ? 0 : entry.hi, vanishes ? 0 : entry.lo});
        }
        SolveTeam::sync();
    }
    auto&& triangle = output(triangles[job.index]);
    for (int field = SolveTeam::lane(); job.stores && field < ENTRIES + TALLIES; field += SolveTeam::SIZE)
        ((Real*)&triangle)[field] = field == row_start(Q, P) + P + 1 ? 0 : R.hi[field];
}
