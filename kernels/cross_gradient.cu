// The Sums that a pass over the rows would give at the first coefficients, from the cross products.
#include "cross.cuh"
#include "solution.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    cross_gradient(Records<const Cross> crosses, long long count, const Solution solution, Records<Sums> all_sums) {
    const Job<SolveTeam> job(blockIdx.x, count);
    const Cross& cross = crosses[job.index];
    const Vector& vector = solution.coef[job.index];
    const Real* coef = vector.at;
    const Estimate& estimate = solution.estimates[job.index];
    auto&& sums = output(all_sums[job.index]);
    Real squares = 0;
    for (int j = SolveTeam::lane(); j <= P; j += SolveTeam::SIZE) {
        const Pair with_y = entry_of(cross, j, P);
        TwoDoubleSum left = {with_y.hi, with_y.lo};
#pragma unroll 4
        for (int i = 0; i < P; ++i) add_pair_product(left, entry_of(cross, i, j), {-coef[i], 0});
        const Real with_residual = left.hi + left.lo;
        if (job.stores && j < P) sums.gradient[j] = with_residual;
        squares += j < P ? -coef[j] * with_residual : with_residual;
    }
    squares = SolveTeam::sum(squares);
    const Real size = size_of_terms<SolveTeam>(solution.factor(job.index), coef, estimate.response);
    if (!job.stores || SolveTeam::lane() > 0) return;
    const auto about_center = [&](int i) {
        const Pair own = entry_of(cross, i, P);
        TwoDoubleSum sum = {own.hi, own.lo};
        add_pair_product(sum, entry_of(cross, i, P + 1), {-estimate.center, 0});
        return sum.hi + sum.lo;
    };
    sums.squares = resolved_square(squares, size), sums.shifted = about_center(P + 1);
    sums.shifted_squares = resolved_square(about_center(P) - estimate.center * sums.shifted, estimate.response);
    sums.magnitude = sums.nobs = 0;
}
