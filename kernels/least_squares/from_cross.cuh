// A least-squares fit from the Gram matrix of [X | y | 1] in two doubles: Cholesky, back substitution, and one step of
// iterative refinement whose gradient X'Wy - X'WX b comes from the same matrix.
#include "least_squares/factor_cross.cuh"
#include "least_squares/solve.cuh"
#include "least_squares/correct.cuh"
#include "least_squares/cross_gradient.cuh"

struct CrossFit {
    Cross cross;
    CrossFactor cholesky;
    Factor factor;
    Model model;
    Sums sums;

    // Fits the model whose Gram matrix is in `cross`. If the error bounds are not met, or the matrix is `doubtful`, its
    // status is RETRY. The whole team calls.
    template <class Team>
    __device__ void solve(Index index, const Settings& settings, double overlapping, Flag doubtful = false) {
        Solver<Team>{cholesky.of<Team>(cross), factor, model}.solve(settings, index, false);
        const Real size = size_of_terms<Team>(factor, model.coef, model.estimate.response);
        cross_gradient<Team>([&](int i, int j) { return entry_of(cross, i, j); }, model, size, sums);
        correct<Team, CROSS>(sums, factor, model);
        if (Team::lane() == 0) {
            model.status = final_cross_status(model.status, model.estimate.rss, size, factor.nobs, overlapping);
            set(doubtful, model.status, RETRY);
        }
        Team::sync();
    }

    template <class Team>
    __device__ void store(const Solution& solution, Index index) const {
        Team::copy(solution.factor(index), factor);
        solution.store<Team>(index, model);
    }

    template <class Team>
    __device__ void fit(const Solution& solution, Index index, const Settings& settings, double overlapping, bool stores,
                        Flag doubtful = false) {
        solution.reserve(index);
        solve<Team>(index, settings, overlapping, doubtful);
        if (stores) store<Team>(solution, index);
    }
};
