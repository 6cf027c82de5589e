// From X'WX and the score to a model's next state: Cholesky factorisation, back substitution, a traced decision.
#include "common/compensated.cuh"
#include "least_squares/solve.cuh"
#include "glm/irls.cuh"

struct Advancer {
    Factor local;  // of this pass's X'WX; if PRECONDITIONED, for the columns X R^-1 of the last factor
    Model model;  // `coef` is the step, and `spare` the coefficients of the constant

    // The whole team calls. Only an `active` model changes. Overwrites the accumulator.
    template <class Team, int PHASE>
    __device__ void advance(Accumulator& accumulator, Iterate& iterate, Factor& factor, const IrlsControl& control,
                            Flag active) {
        const int lane = Team::lane();
        const Solver<Team> solver{accumulator.triangle, local, model};
        const auto basis = [&](int i, int j) -> Real& { return factor.inverse[row_start(P, i) + j]; };
        using Sums = typename PhaseOf<PHASE>::Sums;
        Fields<Sums> totals;
#pragma unroll
        for (int k = 0; k < totals.COUNT; ++k) totals.at[k] = accumulator.totals[k];

        CholeskySummary solved = {};
        solved.columns = P;
        for (int j = lane; j < P; j += Team::SIZE) {
            local.scale[j] = sqrt(solver.R(j, j));
            solved.slope += solver.R(j, P) * iterate.step[j];
            if constexpr (PRECONDITIONED) {
                solver.R(j, j) *= 1 + CHOLESKY_SHIFT;
                model.spare[j] = 0;
                for (int i = 0; i <= j; ++i) model.spare[j] += basis(i, j) * (solver.R(i, P) + accumulator.low[i]);
            } else {
                solved.size += fabs(iterate.point[j]) * local.scale[j];
            }
        }
        Team::sync();
        for (int j = lane; PRECONDITIONED && j < P; j += Team::SIZE) solver.R(j, P) = model.spare[j];
        if constexpr (PHASE == START)
            if (lane == 0) solver.R(P + 1, P + 1) = totals.whole().prior;
        Team::sync();
        cholesky<Team, PHASE == START>(accumulator.triangle.entries);
        for (int j = lane; j < P; j += Team::SIZE) {
            const Flag kept = is_pivot(solver.R(j, j), local.scale[j]);
            local.unscaled_stderr[j] = kept ? 1 / solver.R(j, j) : 0;
            solved.rank += one_if(kept), solved.decrement += solver.R(j, P) * solver.R(j, P);
            set(!kept, local.scale[j], 0);
            if constexpr (FIRTH && PHASE == FINAL) {
                const Real pivot = PRECONDITIONED ? solver.R(j, j) / fabs(basis(j, j)) : solver.R(j, j);
                solved.log_determinant += 2 * log(kept ? pivot : 1);
            }
        }
        Team::sync();
#pragma unroll 1
        for (int j = lane; j < (PHASE == START ? Q : P + 1); j += Team::SIZE) {
            const Real length = solver.substitute(j, local.unscaled_stderr);
            if (j < P) solved.frobenius += length;
        }
        Team::sync();
        solved.rank = Team::sum(solved.rank), solved.full_rank = PRECONDITIONED ? factor.rank : P;
        solved.frobenius = sqrt(Team::sum(solved.frobenius)), solved.decrement = sqrt(Team::sum(solved.decrement));
        solved.slope = Team::sum(solved.slope), solved.size = Team::sum(solved.size);
        if constexpr (FIRTH) solved.log_determinant = Team::sum(solved.log_determinant);
        if constexpr (PHASE == START && PRECONDITIONED) solved.constant = factor.constant;
        if constexpr (PHASE == START && !PRECONDITIONED)
            solved.constant = one_if(spans_constant(sqrt(totals.whole().prior), solver.R(P + 1, P + 1),
                                                    size_of_terms<Team>(local, model.spare, 0), GRAM_NOISE));

        const Decision decision = PhaseOf<PHASE>::decide(totals.whole(), solved, iterate.state, control);
        const Action& action = decision.action;
        Team::sync();
        for (int i = lane; any(active) && i < P; i += Team::SIZE) {
            const auto in_columns = [&](const Real* solution) {
                Real sum = PRECONDITIONED ? 0 : solution[i];
                for (int k = i; PRECONDITIONED && k < P; ++k) sum += basis(i, k) * solution[k];
                return sum;
            };
            const Real change = in_columns(model.coef);
            Pair base = {iterate.base[i], iterate.base_low[i]};
            Real step = 0;
            if constexpr (PHASE == START) {
                set(active, iterate.null[i], decision.state.null_eta * in_columns(model.spare));
                set(action.take != 0 && !(control.has_start != 0 && local.scale[i] > 0), base.hi, change);
            } else {
                const Flag accepts = action.accept != 0, restarts = !accepts && action.restart != 0;
                set(accepts, base.hi, iterate.point[i]), set(accepts, base.lo, iterate.point_low[i]);
                set(accepts && action.take != 0, step, action.take * change);
                set(restarts, base.hi, iterate.null[i]), set(restarts, base.lo, 0);
                set(!accepts && !restarts && action.keep != 0, step, action.keep * iterate.step[i]);
            }
            const Flag commits = active && action.commit != 0;
            if (any(commits)) commit(i, iterate, factor, commits, action.mark != 0);
            if (any(action.noise > 0)) {
                const Flag noise = action.noise > 0 && fabs(base.hi) <= factor.unscaled_stderr[i] * action.noise;
                set(noise, base.hi, 0), set(noise, base.lo, 0);
            }
            const Pair sum = two_sum(base.hi, step), point = two_sum(sum.hi, sum.lo + base.lo);
            set(active, iterate.base[i], base.hi), set(active, iterate.base_low[i], base.lo);
            set(active, iterate.step[i], step);
            set(active, iterate.point[i], point.hi), set(active, iterate.point_low[i], point.lo);
        }
        only_for(active && lane == 0, iterate.state, [&] { iterate.state = decision.state; });
        if (PHASE == START && lane == 0) {
            set(active, factor.rank, solved.rank), set(active, factor.nobs, decision.state.nobs);
            set(active, factor.status, decision.state.outcome);
        }
        Team::sync();
    }

    // Stores row i of the new R^-1, and its norm, the unscaled standard error.
    __device__ void commit(int i, Iterate& iterate, Factor& factor, Flag when, Flag mark) const {
        Real* row = factor.inverse + row_start(P, i);
        Real square = 0, peak = PRECONDITIONED ? factor.unscaled_stderr[i] : 1;
        peak = peak > 0 ? peak : 1;
        const Real shrink = PRECONDITIONED ? 1 / peak : 1;  // keeps the squares in range
        for (int j = P - 1; j >= i; --j) {
            Real entry = PRECONDITIONED ? 0 : local.inverse[row_start(P, i) + j];
            for (int k = i; PRECONDITIONED && k <= j; ++k) entry += row[k] * local.inverse[row_start(P, k) + j];
            set(when, row[j], entry), square += (entry * shrink) * (entry * shrink);
        }
        set(when && mark, iterate.diverges[i], one_if(is_growing(sqrt(square))));
        set(when, factor.unscaled_stderr[i], peak * sqrt(square));
        if constexpr (!PRECONDITIONED) set(when, factor.scale[i], local.scale[i]);
    }
};

// Writes a model's public results. A model that is not done is marked for another launch.
template <class Team>
__device__ void store_results(const Solution& solution, Index index, const Iterate& iterate, const Factor& factor) {
    const Whole code = iterate.state.phase == DONE ? truncated(iterate.state.outcome) : RETRY;
    const Flag failed = code == TOO_FEW_ROWS || code == INVALID_DATA;
    const Real sigma = sqrt(iterate.state.dispersion);
    auto &&coef = output(solution.coef[index]), &&errors = output(solution.standard_error[index]);
    for (int j = Team::lane(); j < P; j += Team::SIZE) {
        const Flag defined = !failed && factor.scale[j] > 0 && iterate.diverges[j] == 0;
        coef.at[j] = failed ? not_a_number() : iterate.point[j];
        errors.at[j] = defined ? factor.unscaled_stderr[j] * sigma : not_a_number();
    }
    if (Team::lane() == 0) solution.report(index, code);
}
