// The second half of a step of iterative refinement: b += R^-1 R^-T g for g = X'W(y - Xb), and the convergence test.
#include "common/compensated.cuh"
#include "least_squares/solution.cuh"

// z = R^-T g. Returns the lane's part of |z|^2. The whole team calls, and may read z on return.
template <class Team>
__device__ __forceinline__ Real solve_transposed(const Factor& factor, const Real* g, Real* z) {
    Real square = 0;
    for (int j = Team::lane(); j < P; j += Team::SIZE) {
        Real part = 0;
#pragma unroll 8
        for (int i = 0; i <= j; ++i) part += factor.inverse[row_start(P, i) + j] * g[i];
        z[j] = part;
        square += part * part;
    }
    Team::sync();
    return square;
}

// Entry i of R^-1 z.
__device__ __forceinline__ Real inverse_times(const Factor& factor, int i, const Real* z) {
    Real sum = 0;
#pragma unroll 8
    for (int j = i; j < P; ++j) sum += factor.inverse[row_start(P, i) + j] * z[j];
    return sum;
}

// Corrects and assesses a model whose status is REFINING. b is kept in two doubles. The whole team calls, and may read
// `model` on return.
template <class Team, int LEVEL>
__device__ void correct(const Sums& sums, const Factor& factor, Model& model) {
    const int lane = Team::lane();
    const Flag active = model.status == REFINING;
    Estimate& estimate = model.estimate;
    const Real response = estimate.response;
    const Real bound = estimate.residual, previous = estimate.step;
    const Real size = size_of_terms<Team>(factor, model.coef, response);

    if constexpr (LEVEL == CROSS) {  // add the effect of rounding X'WX to `moved`, for is_noise
        for (int j = lane; j < P; j += Team::SIZE) {
            Real part = 0;
            for (int i = 0; i <= j; ++i)
                part += fabs(model.coef[i] * factor.scale[i] * factor.scale[i] * factor.inverse[row_start(P, i) + j]);
            model.spare[j] = part;
        }
        Team::sync();
        for (int i = lane; any(active) && i < P; i += Team::SIZE) {
            Real part = 0;
            for (int j = i; j < P; ++j) part += fabs(factor.inverse[row_start(P, i) + j]) * model.spare[j];
            set(active, estimate.moved[i], estimate.moved[i] + CROSS_ROUNDING * part);
        }
        Team::sync();
    }

    Real gain = solve_transposed<Team>(factor, sums.gradient, model.spare);
    Real smallest = infinity();
    for (int i = lane; any(active) && i < P; i += Team::SIZE) {
        const Real change = inverse_times(factor, i, model.spare);
        const Pair coef = two_sum(model.coef[i], estimate.low[i] + change);
        set(active, model.coef[i], coef.hi), set(active, estimate.low[i], coef.lo);
        set(active, estimate.moved[i], estimate.moved[i] + fabs(change));
        if (any(factor.scale[i] > 0))
            set(factor.scale[i] > 0, smallest, fmin(smallest, fabs(coef.hi) / factor.unscaled_stderr[i]));
    }
    const Real precision = LEVEL == COARSE ? COARSE_PRECISION * sqrt(factor.nobs)
                           : LEVEL == FINE ? FINE_PRECISION : CROSS_PRECISION * fmax(factor.frobenius, 1.0);
    const Conditioning design = {factor.status, factor.frobenius, factor.contraction, factor.nobs - factor.rank};
    gain = Team::sum(gain), smallest = Team::least(smallest);
    const RefinementStep step = {sums.squares, gain, bound, previous, smallest, size, precision, Real(LEVEL)};
    Assessment assessment = assess_step(design, step);
    Real margin = infinity();
    for (int i = lane; LEVEL >= FINE && any(active) && i < P; i += Team::SIZE) {
        const Real error = factor.unscaled_stderr[i] * assessment.noise;
        const Flag noise = active && is_noise(model.coef[i], estimate.moved[i], error, assessment.rss, LEVEL);
        set(noise, model.coef[i], 0), set(noise, estimate.low[i], 0);
        if constexpr (LEVEL == CROSS)
            margin = fmin(margin, cross_margin(model.coef[i], factor.unscaled_stderr[i], assessment.rss, size));
    }
    if constexpr (LEVEL == CROSS)
        assessment.status = cross_status(assessment.status, assessment.rss, size, response, factor.frobenius, factor.nobs,
                                         Team::least(margin));
    const Real total = sum_about_mean(sums.shifted_squares, sums.shifted, factor.ones, factor.constant);
    Team::sync();
    if (any(active)) {
        model.conclude<Team>(assessment, factor, active);
        if (lane == 0) set(active, estimate.total, total);
    }
    Team::sync();
}
