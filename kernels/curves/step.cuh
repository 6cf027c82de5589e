// Judges the point on trial, and finds the next. One lane does this for a model, while the rest of its team waits.
#include "curves/search.cuh"
#include "least_squares/solve.cuh"

// A team of one lane that shares no barriers with others.
struct Solo : Team<1, 1> {
    __device__ static int lane() { return 0; }
    __device__ static void sync() {}
    __device__ static bool anyone(Flag wants) { return any(wants); }
};

__device__ __forceinline__ Real& entry(Triangle& triangle, int i, int j) { return triangle.entries[row_start(Q, i) + j]; }

template <class Term>
__device__ __forceinline__ Real sum_of(int first, int end, Term term) {
    Real total = 0;
#pragma unroll UNROLLED
    for (int k = first; k < end; ++k) total += term(k);
    return total;
}

__device__ __forceinline__ Real squared(Real value) { return value * value; }

__device__ __forceinline__ Real column_square(Triangle& R, int j) {
    return sum_of(0, j + 1, [&](int i) { return squared(entry(R, i, j)); });
}

struct Stepper {
    Triangle work, hessian;
    Factor factor;
    Model model;  // its `coef` is the step, and `spare` is Newton's
    Real norm[P], gradient[P], held[P], z[P], turn[P];
    Real crest;  // the first parameter that is on one, or P

    __device__ __forceinline__ void advance(Search& search, Linear& trial, const Control& control, Flag going) {
        Linear& at_base = search.linear;
        Trial change = {trial.deviance, at_base.deviance, Real(0), Real(1), Real(0), Real(0), Real(0)};
#pragma unroll UNROLLED
        for (int j = 0; j < P; ++j) {
            const Real value = search.point[j], square = column_square(trial.triangle, j);
            const Real before = column_square(at_base.triangle, j), share = search.dropped[j] > 0 ? not_a_number() : square / before;
            change.check += (search.lower[j] <= search.upper[j] ? value : infinity()) + square;
            change.least_share = fmin(change.least_share, share), change.most_share = fmax(change.most_share, share);
            const Flag lands = value != search.base[j] && (value == search.lower[j] || value == search.upper[j]);
            set(lands, change.lands, 1);
            set(lands && is_stranded(square, before, trial.curvature[row_start(P, j) + j]), change.strands, 1);
        }
        change.check += column_square(trial.triangle, P) + column_square(trial.triangle, P + 1);
        trial.data = at_base.data;
        const Verdict verdict = judge_trial(search.progress, control, trial.data, change);
        trial.triangle.nobs = trial.data.nobs;
        trial.triangle.log_weights = trial.triangle.invalid = trial.triangle.tiny = 0;
        for (int k = 0; k < FIELDS_OF<Linear>; ++k) set(verdict.accepts > 0, ((Real*)&at_base)[k], ((Real*)&trial)[k]);
        for (int j = 0; j < P; ++j) {
            set(verdict.accepts > 0, search.arrival[j], search.point[j] - search.base[j]);
            set(verdict.accepts > 0, search.base[j], search.point[j]);
        }
        search.progress = verdict.progress;
        going &= verdict.progress.is_done == 0;
        only_for(going, search.progress, [&] { propose(search, control, going); });
    }

  private:
    __device__ __forceinline__ Real& inverse(int i, int j) { return factor.inverse[row_start(P, i) + j]; }

    __device__ __forceinline__ static Real length_of(const Search& search, const Real* step) {
        return sqrt(sum_of(0, P, [&](int j) { return squared(search.scale[j] * step[j]); }));
    }

    // Entry (i, j) of the curvature, among the parameters that are free.
    __device__ __forceinline__ Real curvature(const Search& search, int i, int j) const {
        return factor.scale[i] > 0 && factor.scale[j] > 0 ? search.linear.curvature[row_start(P, min(i, j)) + max(i, j)] : 0;
    }

    __device__ __forceinline__ void propose(Search& search, const Control& control, Flag going) {
        Triangle& R = search.linear.triangle;
        Real size = sqrt(search.linear.fitted);
#pragma unroll UNROLLED
        for (int j = 0; j < P; ++j) {
            norm[j] = sqrt(column_square(R, j));
            gradient[j] = sum_of(0, j + 1, [&](int i) { return entry(R, i, j) * entry(R, i, P); });
            const Real own = search.lower[j] == search.upper[j] ? 0 : search.linear.curvature[row_start(P, j) + j];
            search.scale[j] = scale_of(search.scale[j], norm[j], own);
            size += fabs(search.base[j]) * norm[j];
        }
        crest = P;
        for (int j = P - 1; j >= 0; --j) {
            const Real value = search.base[j], lower = search.lower[j], upper = search.upper[j];
            const Flag is_idle = has_no_effect(value, norm[j], search.scale[j], size);
            const Real own = search.linear.curvature[row_start(P, j) + j];
            set(is_idle && is_on_crest(lower, upper, search.scale[j], own), crest, j);
            held[j] = one_if(is_idle || is_blocked(value, lower, upper, gradient[j]));
            search.dropped[j] = why_dropped(value, lower, upper, one_if(is_idle), search.scale[j], own);
        }
        // A parameter that the step would push out of its bounds is held too, and the step is found again.
        Progress& progress = search.progress;
        Flag waiting = going;
#pragma unroll 1
        for (bool is_first = true; any(waiting); is_first = false) {
            const Choice choice = choose_step(progress, control, two_steps(search, size, waiting));
            if (is_first) progress = choice.progress, waiting &= progress.is_done == 0;
            if (!any(waiting)) break;
            Real* step = model.coef;
            for (int j = 0; j < P; ++j) set(choice.newton > 0, step[j], choice.newton * model.spare[j]), turn[j] = 0;
            if (any(waiting && choice.is_damped > 0)) damp(search, waiting && choice.is_damped > 0);
            Flag again = false;
            for (int j = 0; j < P; ++j) {
                const Flag blocked = held[j] == 0 && is_blocked(search.base[j], search.lower[j], search.upper[j], step[j]);
                set(blocked, held[j], 1), again |= blocked;
            }
            move(search, waiting && !again, choice.newton > 0);
            waiting &= again;
        }
    }

    // Gauss and Newton's step, and Newton's, in the parameters that are neither held nor aliased.
    __device__ __forceinline__ Proposal two_steps(Search& search, Real size, Flag waiting) {
        const Solver<Solo> solver{work, factor, model};
        work = search.linear.triangle;
        for (int j = 0; j < P; ++j) factor.scale[j] = norm[j];
#pragma unroll 1
        for (int j = 0; j < P; ++j)
            if (any(waiting && held[j] > 0)) solver.drop(j, held[j] > 0);
        const Real frobenius = sqrt(solver.invert(RANK_TOL, waiting));

        // In the basis of R the Hessian is I - R^-T curvature R^-1, which is near I however ill-conditioned R is.
#pragma unroll UNROLLED
        for (int j = 0; j < P; ++j) {
#pragma unroll UNROLLED
            for (int i = 0; i <= j; ++i) z[i] = sum_of(0, j + 1, [&](int k) { return curvature(search, i, k) * inverse(k, j); });
#pragma unroll UNROLLED
            for (int i = 0; i <= j; ++i)
                entry(hessian, i, j) = double(i == j) - sum_of(0, i + 1, [&](int k) { return inverse(k, i) * z[k]; });
            entry(hessian, j, P) = factor.scale[j] > 0 ? entry(work, j, P) : 0, entry(hessian, j, P + 1) = 0;
        }
        const Real gain = sum_of(0, P, [&](int j) { return squared(entry(hessian, j, P)); });
        cholesky<Solo, false>(hessian.entries);
        Real failed = P;  // the first pivot that is not positive, which gives a direction of negative curvature
        for (int i = P - 1; i >= 0; --i) set(entry(hessian, i, i) == 0, failed, i);
#pragma unroll UNROLLED
        for (int i = P - 1; i >= 0; --i) {
            const Real rest = sum_of(i + 1, P, [&](int j) { return entry(hessian, i, j) * z[j]; });
            z[i] = i < failed ? ((failed == P ? entry(hessian, i, P) : 0) - rest) / entry(hessian, i, i) : one_if(i == failed);
        }
        Real* newton = model.spare;
        for (int i = 0; i < P; ++i) newton[i] = sum_of(i, P, [&](int j) { return inverse(i, j) * z[j]; });
        const Flag climbs = failed < P && sum_of(0, P, [&](int j) { return gradient[j] * newton[j]; }) < 0;
        for (int j = 0; j < P; ++j) set(climbs, newton[j], -newton[j]);
        const Real rank = sum_of(0, P, [&](int j) { return one_if(factor.scale[j] > 0); });
        for (int j = 0; j < P && any(crest < P); ++j) {
            const Real step = (search.base[j] == search.upper[j] ? -1.0 : 1.0) * rsqrt(search.linear.curvature[row_start(P, j) + j]);
            set(crest < P, newton[j], crest == j ? step : 0), set(crest < P, z[j], one_if(crest == j));
            set(crest == j, factor.scale[j], 1);  // so that its curvature counts in `move`
        }
        return {gain, length_of(search, model.coef), sum_of(0, P, [&](int j) { return squared(z[j]); }),
                length_of(search, newton), one_if(failed == P && crest == P), frobenius, work.nobs - rank, search.linear.deviance,
                size, length_of(search, search.base)};
    }

    // Marquardt's step, of about the radius in length: the least-squares solution of [R; sqrt(damping) diag(scale)].
    __device__ __forceinline__ void damp(Search& search, Flag trying) {
        const Real radius = search.progress.radius;
        const auto is_free = [&](int j) { return held[j] == 0 && search.scale[j] > 0; };
        const Real steepness = sum_of(0, P, [&](int j) { return is_free(j) ? squared(gradient[j] / search.scale[j]) : 0; });
        Real damping = first_damping(search.progress.damping, sqrt(steepness), radius);
        for (int j = 0; j < P; ++j) factor.unscaled_stderr[j] = is_free(j) ? 1 / search.scale[j] : 0;
        const Real* unit = factor.unscaled_stderr;
#pragma unroll 1
        for (int trial = 0; trial < MOST_DAMPINGS && any(trying); ++trial) {
            // The columns are divided by their scales. Rows 0 to k of `below` are all that reflection k meets.
            const auto below = [&](int i, int j) -> Real& { return entry(hessian, i, j); };
            const Real root = sqrt(damping);
#pragma unroll UNROLLED
            for (int k = 0; k < P; ++k) {
                Real* row = &entry(work, k, 0);
#pragma unroll UNROLLED
                for (int j = k; j < Q; ++j)
                    below(k, j) = entry(search.linear.triangle, k, j) * (j < P ? unit[j] : 1);
                const Reflection h(sum_of(0, k + 1, [&](int i) { return squared(below(i, k)); }), root);
#pragma unroll UNROLLED
                for (int j = k + 1; j < Q; ++j) {
                    const Real s = h.scale * sum_of(0, k + 1, [&](int i) { return below(i, k) * below(i, j); });
                    row[j] = s * h.head;
#pragma unroll UNROLLED
                    for (int i = 0; i <= k; ++i) below(i, j) += s * below(i, k);
                }
                row[k] = 1 / h.beta;
            }
            substitute(P + 1);
            for (int j = 0; j < P; ++j) set(trying, turn[j], z[j] * unit[j]);
            const Real square = substitute(P), length = sqrt(square);
            const Real shrink = fmin(Real(1), SLACK * radius / length);
            for (int j = 0; j < P; ++j) set(trying, model.coef[j], shrink * z[j] * unit[j]);
#pragma unroll UNROLLED
            for (int j = 0; j < P; ++j)
                z[j] = (z[j] - sum_of(0, j, [&](int i) { return entry(work, i, j) * z[i]; })) * entry(work, j, j);
            set(trying, search.progress.damping, damping);
            damping = next_damping(damping, length, sum_of(0, P, [&](int j) { return squared(z[j]); }) / square, radius);
            trying &= damping > 0;
        }
        const Real along = sum_of(0, P, [&](int j) { return squared(search.scale[j]) * model.coef[j] * search.arrival[j]; });
        const Real multiple =
            acceleration(along, length_of(search, model.coef), length_of(search, search.arrival), length_of(search, turn));
        for (int j = 0; j < P; ++j) turn[j] = multiple > 0 ? -multiple * turn[j] : 0;
    }

    // Solves the damped system for one of its right-hand sides, into z. Returns the squared length.
    __device__ __forceinline__ Real substitute(int side) {
#pragma unroll UNROLLED
        for (int i = P - 1; i >= 0; --i)
            z[i] = (entry(work, i, side) - sum_of(i + 1, P, [&](int j) { return entry(work, i, j) * z[j]; })) * entry(work, i, i);
        return sum_of(0, P, [&](int j) { return squared(z[j]); });
    }

    // Puts the step on trial, as far as the first bound that it meets.
    __device__ __forceinline__ void move(Search& search, Flag moves, Flag is_newton) {
        Real *step = model.coef, fraction = 1;
        for (int j = 0; j < P; ++j) fraction = fmin(fraction, reach(search.base[j], search.lower[j], search.upper[j], step[j]));
        Real bend = 0;
#pragma unroll UNROLLED
        for (int i = 0; i < P; ++i) {
            set(moves, search.point[i], landing(search.base[i], search.lower[i], search.upper[i], step[i], fraction, turn[i]));
            bend += squared(sum_of(i, P, [&](int j) { return entry(search.linear.triangle, i, j) * step[j]; }));
            bend -= is_newton ? step[i] * sum_of(0, P, [&](int j) { return curvature(search, i, j) * step[j]; }) : 0;
        }
        const Real slope = 2 * fraction * sum_of(0, P, [&](int j) { return gradient[j] * step[j]; });
        set(moves, search.progress.length, fraction * length_of(search, step));
        set(moves, search.progress.slope, slope), set(moves, search.progress.predicted, slope - squared(fraction) * bend);
    }
};
