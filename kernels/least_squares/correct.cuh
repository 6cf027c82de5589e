// The second half of a step of iterative refinement: b += R^-1 R^-T g for g = X'W(y - Xb), and the convergence test.
#include "common/compensated.cuh"
#include "least_squares/solution.cuh"

// Corrects and assesses a model whose status is REFINING; at PLAIN, starts one. b is kept in two doubles. The whole
// team calls, and may read `model` on return.
template <class Team, int LEVEL>
__device__ void correct(const Sums& sums, const Factor& factor, Model& model) {
    const int lane = Team::lane();
    const Flag active = LEVEL == PLAIN || model.status == REFINING;
    Estimate& estimate = model.estimate;
    const Real response = LEVEL == PLAIN ? sqrt(sums.squares) : estimate.response;
    const Real bound = LEVEL == PLAIN ? 0 : estimate.residual, previous = LEVEL == PLAIN ? 0 : estimate.step;
    const Real size = LEVEL == PLAIN ? response : size_of_terms<Team>(factor, model.coef, response);

    if constexpr (LEVEL == CROSS) {  // add the effect of rounding X'WX to `moved`, for is_noise
        for (int j = lane; j < P; j += Team::SIZE) {
            Real part = 0;
            for (int i = 0; i <= j; ++i)
                part += fabs(model.coef[i] * factor.scale[i] * factor.scale[i] * factor.inverse[row_start(P, i) + j]);
            model.spare[j] = part;
        }
        Team::sync();
        for (int i = lane; any(active) && i < P; i += Team::SIZE)
            for (int j = i; j < P; ++j)
                set(active, estimate.moved[i],
                    estimate.moved[i] + CROSS_ROUNDING * fabs(factor.inverse[row_start(P, i) + j]) * model.spare[j]);
        Team::sync();
    }

    Real gain = 0;
    for (int j = lane; j < P; j += Team::SIZE) {
        Real part = 0;
#pragma unroll 8
        for (int i = 0; i <= j; ++i) part += factor.inverse[row_start(P, i) + j] * sums.gradient[i];
        model.spare[j] = part;
        gain += part * part;
    }
    Team::sync();
    Real smallest = infinity();
    for (int i = lane; any(active) && i < P; i += Team::SIZE) {
        Real change = 0;
#pragma unroll 8
        for (int j = i; j < P; ++j) change += factor.inverse[row_start(P, i) + j] * model.spare[j];
        const Pair coef = LEVEL == PLAIN ? Pair{change, 0} : two_sum(model.coef[i], estimate.low[i] + change);
        set(active, model.coef[i], coef.hi), set(active, estimate.low[i], coef.lo);
        set(active, estimate.moved[i], LEVEL == PLAIN ? 0 : estimate.moved[i] + fabs(change));
        if (any(factor.scale[i] > 0))
            set(factor.scale[i] > 0, smallest, fmin(smallest, fabs(coef.hi) / factor.unscaled_stderr[i]));
    }
    const Real precision = LEVEL == PLAIN ? 1 : LEVEL == COARSE ? COARSE_PRECISION * sqrt(factor.nobs)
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
    if constexpr (LEVEL == PLAIN)
        assessment.status =
            judge_response(assessment.status, factor.status, response, sums.magnitude, sums.nobs, factor.nobs);
    const Real total = sum_about_mean(sums.shifted_squares, sums.shifted, factor.ones, factor.constant);
    Team::sync();
    if (any(active)) {
        model.conclude<Team>(assessment, factor, active);
        if (lane == 0) set(active, estimate.total, total);
        if (lane == 0 && LEVEL == PLAIN)
            estimate.response = response, estimate.center = mean_of(sums.shifted, factor.ones, factor.constant);
    }
    Team::sync();
}
