// From a Sweep to a model's next state: the Cholesky factor and substitution of least squares, then a traced decision.
#include "compensated.cuh"
#include "solve.cuh"
#include "irls.cuh"

struct Advancer {
    Factor local;  // of the sweep's own information: in the caller's columns, or if CAREFUL in the last factor's basis
    Model model;   // `coef` solves for the score, and `spare` for the column of ones

    // The whole team calls. Only an `active` model changes. Destroys the sweep.
    template <class Team, int PHASE>
    __device__ void advance(Sweep& sweep, Iterate& iterate, Factor& factor, const Limits& limits, bool active) {
        const int lane = Team::lane();
        const Solver<Team> solver{sweep.triangle, local, model};
        const auto basis = [&](int i, int j) -> double& { return factor.inverse[row_start(P, i) + j]; };
        using Sums = typename PhaseOf<PHASE>::Sums;
        Fields<Sums> totals;
#pragma unroll
        for (int k = 0; k < totals.COUNT; ++k) totals.at[k] = sweep.totals[k];

        Solved solved = {P};
        for (int j = lane; j < P; j += Team::SIZE) {
            local.scale[j] = sqrt(solver.R(j, j));
            solved.slope += solver.R(j, P) * iterate.step[j];
            if constexpr (CAREFUL) {
                solver.R(j, j) *= 1 + CHOLESKY_SHIFT;
                model.spare[j] = 0;
                for (int i = 0; i <= j; ++i) model.spare[j] += basis(i, j) * (solver.R(i, P) + sweep.low[i]);
            } else {
                solved.size += fabs(iterate.point[j]) * local.scale[j];
            }
        }
        Team::sync();
        for (int j = lane; CAREFUL && j < P; j += Team::SIZE) solver.R(j, P) = model.spare[j];
        if constexpr (PHASE == START)
            if (lane == 0) solver.R(P + 1, P + 1) = totals.whole().prior;
        Team::sync();
        cholesky<Team, PHASE == START>(sweep.triangle.entries);
        for (int j = lane; j < P; j += Team::SIZE) {
            const bool kept = is_pivot(solver.R(j, j), local.scale[j]);
            local.spread[j] = kept ? 1 / solver.R(j, j) : 0;
            solved.rank += kept, solved.decrement += solver.R(j, P) * solver.R(j, P);
            if (!kept) local.scale[j] = 0;
        }
        Team::sync();
#pragma unroll 1
        for (int j = lane; j < (PHASE == START ? Q : P + 1); j += Team::SIZE) {
            const double length = solver.substitute(j, local.spread);
            if (j < P) solved.frobenius += length;
        }
        Team::sync();
        solved.rank = Team::sum(solved.rank), solved.full_rank = CAREFUL ? factor.rank : P;
        solved.frobenius = sqrt(Team::sum(solved.frobenius)), solved.decrement = sqrt(Team::sum(solved.decrement));
        solved.slope = Team::sum(solved.slope), solved.size = Team::sum(solved.size);
        if constexpr (PHASE == START && CAREFUL) solved.constant = factor.constant;
        if constexpr (PHASE == START && !CAREFUL)
            solved.constant = spans_constant(sqrt(totals.whole().prior), solver.R(P + 1, P + 1),
                                             size_of_terms<Team>(local, model.spare, 0), GRAM_NOISE);

        const Move move = PhaseOf<PHASE>::decide(totals.whole(), solved, iterate.progress, limits);
        const Action& action = move.action;
        Team::sync();
        for (int i = lane; active && i < P; i += Team::SIZE) {
            const auto in_columns = [&](const double* solution) {
                double sum = CAREFUL ? 0 : solution[i];
                for (int k = i; CAREFUL && k < P; ++k) sum += basis(i, k) * solution[k];
                return sum;
            };
            const double change = in_columns(model.coef);
            Pair base = {iterate.base[i], iterate.base_low[i]};
            double step = 0;
            if constexpr (PHASE == START) {
                iterate.null[i] = move.progress.level * in_columns(model.spare);
                if (action.take && !(limits.has_start && local.scale[i] > 0)) base.hi = change;
            } else if (action.accept) {
                base = {iterate.point[i], iterate.point_low[i]};
                if (action.take) step = action.take * change;
            } else if (action.restart) {
                base = {iterate.null[i], 0};
            } else if (action.keep) {
                step = action.keep * iterate.step[i];
            }
            if (action.commit) commit(i, iterate, factor, action.mark);
            if (action.noise > 0 && fabs(base.hi) <= factor.spread[i] * action.noise) base = {0, 0};
            const Pair sum = two_sum(base.hi, step), point = two_sum(sum.hi, sum.lo + base.lo);
            iterate.base[i] = base.hi, iterate.base_low[i] = base.lo, iterate.step[i] = step;
            iterate.point[i] = point.hi, iterate.point_low[i] = point.lo;
        }
        if (active && lane == 0) {
            iterate.progress = move.progress;
            if constexpr (PHASE == START) factor.rank = solved.rank, factor.nobs = move.progress.nobs;
            if constexpr (PHASE == START) factor.status = move.progress.outcome;
        }
        Team::sync();
    }

    // Row i of the new factor.
    __device__ void commit(int i, Iterate& iterate, Factor& factor, bool mark) const {
        double* row = factor.inverse + row_start(P, i);
        double square = 0, peak = CAREFUL ? factor.spread[i] : 1;
        peak = peak > 0 ? peak : 1;
        const double shrink = CAREFUL ? 1 / peak : 1;  // keeps the squares in range
        for (int j = P - 1; j >= i; --j) {
            double entry = CAREFUL ? 0 : local.inverse[row_start(P, i) + j];
            for (int k = i; CAREFUL && k <= j; ++k) entry += row[k] * local.inverse[row_start(P, k) + j];
            row[j] = entry, square += (entry * shrink) * (entry * shrink);
        }
        if (mark) iterate.diverges[i] = is_growing(sqrt(square));
        factor.spread[i] = peak * sqrt(square);
        if constexpr (!CAREFUL) factor.scale[i] = local.scale[i];
    }
};

// Writes a model's public results. A model that is not done is marked for another launch.
template <class Team>
__device__ void publish(const Solution& solution, long long index, const Iterate& iterate, const Factor& factor) {
    const int code = iterate.progress.phase == DONE ? int(iterate.progress.outcome) : RETRY;
    const bool failed = code == TOO_FEW_ROWS || code == INVALID_DATA;
    const double sigma = sqrt(iterate.progress.dispersion);
    for (int j = Team::lane(); j < P; j += Team::SIZE) {
        const bool defined = !failed && factor.scale[j] > 0 && iterate.diverges[j] == 0;
        solution.coef[index * P + j] = failed ? not_a_number() : iterate.point[j];
        solution.standard_error[index * P + j] = defined ? factor.spread[j] * sigma : not_a_number();
    }
    if (Team::lane() == 0) solution.report(index, code);
}
