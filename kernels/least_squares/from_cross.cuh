// A least-squares fit from the Gram matrix of [X | y | 1] in two doubles: Cholesky, back substitution, and one step of
// iterative refinement whose gradient X'Wy - X'WX b comes from the same matrix.
#include "least_squares/factor_cross.cuh"
#include "least_squares/solve.cuh"
#include "least_squares/correct.cuh"

struct CrossFit {
    Cross cross;
    CrossFactor cholesky;
    Factor factor;
    Model model;
    Sums sums;

    // Fits the model whose Gram matrix is in `cross`, and stores it. If the error bounds are not met, its status is
    // RETRY. The whole team calls.
    template <class Team>
    __device__ void fit(const Solution& solution, Index index, const Settings& settings, double overlapping, bool stores) {
        Solver<Team>{cholesky.of<Team>(cross), factor, model}.solve(settings, index, false);
        const Real size = size_of_terms<Team>(factor, model.coef, model.estimate.response);
        sum_gradient<Team>(size);
        correct<Team, CROSS>(sums, factor, model);
        if (Team::lane() == 0)
            model.status = final_cross_status(model.status, model.estimate.rss, size, factor.nobs, overlapping);
        Team::sync();
        if (!stores) return;
        Team::copy(solution.factor(index), factor);
        solution.store<Team>(index, model);
    }

  private:
    // The Sums that a pass over the rows would give at the first coefficients.
    template <class Team>
    __device__ void sum_gradient(Real size) {
        const Estimate& estimate = model.estimate;
        Real squares = 0;
        for (int j = Team::lane(); j <= P; j += Team::SIZE) {
            const Pair with_y = entry_of(cross, j, P);
            TwoDoubleSum left = {with_y.hi, with_y.lo};
#pragma unroll 4
            for (int i = 0; i < P; ++i) {
                const Pair entry = entry_of(cross, i, j);
                left.add_product(entry.hi, -model.coef[i]), left.add_small_product(entry.lo, -model.coef[i]);
            }
            const Real with_residual = left.hi + left.lo;
            if (j < P) sums.gradient[j] = with_residual;
            squares += j < P ? -model.coef[j] * with_residual : with_residual;
        }
        squares = Team::sum(squares);
        const auto about_center = [&](int i) {
            const Pair own = entry_of(cross, i, P);
            TwoDoubleSum sum = {own.hi, own.lo};
            add_pair_product(sum, entry_of(cross, i, P + 1), {-estimate.center, 0});
            return sum.hi + sum.lo;
        };
        if (Team::lane() == 0) {
            sums.squares = resolved_square(squares, size), sums.shifted = about_center(P + 1);
            sums.shifted_squares = resolved_square(about_center(P) - estimate.center * sums.shifted, estimate.response);
            sums.magnitude = sums.nobs = 0;
        }
        Team::sync();
    }
};
