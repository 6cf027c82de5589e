// The gradient X'Wy - X'WX b and the residual sum of squares, from a Gram matrix in two doubles instead of the rows.
#include "least_squares/cross.cuh"
#include "least_squares/solution.cuh"

// `entry(i, j)` is that of the Gram matrix of [X | y | 1]. The low parts of b are taken as zero. The whole team calls.
template <class Team, class Entry>
__device__ void cross_gradient(Entry entry, const Model& model, Real size, Sums& sums) {
    const Estimate& estimate = model.estimate;
    Real squares = 0;
    for (int j = Team::lane(); j <= P; j += Team::SIZE) {
        const Pair with_y = entry(j, P);
        TwoDoubleSum left = {with_y.hi, with_y.lo};
#pragma unroll 4
        for (int i = 0; i < P; ++i) add_pair_product(left, entry(i, j), -model.coef[i]);
        const Real with_residual = left.hi + left.lo;
        if (j < P) sums.gradient[j] = with_residual;
        squares += j < P ? -model.coef[j] * with_residual : with_residual;
    }
    squares = Team::sum(squares);
    const auto about_center = [&](int i) {
        const Pair own = entry(i, P);
        TwoDoubleSum sum = {own.hi, own.lo};
        add_pair_product(sum, entry(i, P + 1), -estimate.center);
        return sum.hi + sum.lo;
    };
    if (Team::lane() == 0) {
        sums.squares = resolved_square(squares, size), sums.shifted = about_center(P + 1);
        sums.shifted_squares = resolved_square(about_center(P) - estimate.center * sums.shifted, estimate.response);
    }
    Team::sync();
}
