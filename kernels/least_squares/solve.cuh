// From the R factor of [X | y | 1] to the rank, R^-1 and the unrefined coefficients. Columns are dealt cyclically to
// the lanes of a team.
#include "least_squares/solution.cuh"

struct Settings {
    double tol, min_rows, refine, in_range;
    const bool* dropped;  // P flags a model: columns to leave out whatever the data. May be null.
};

// Cholesky in place, of the packed Gram matrix of [X | y | 1]. A row with no positive pivot becomes zero. TAILS asks
// also for the last two diagonal entries: the residual norms of y and of the ones.
template <class Team, bool TAILS = true>
__device__ void cholesky(Real* G) {
    for (int k = 0; k < P; ++k) {
        Real* row = G + row_start(Q, k);
        // Two loop orders for the same sums. A team of one lane updates whole rows, to avoid a chain of dependent
        // operations.
        for (int i = 0; Team::ALONE && i < k; ++i) {
            const Real *above = G + row_start(Q, i), multiplier = above[k];
            IN_VECTORS
            for (int j = k; j < Q; ++j) row[j] -= multiplier * above[j];
        }
        for (int j = k + Team::lane(); !Team::ALONE && j < Q; j += Team::SIZE) {
            Real entry = row[j];
            const Real* above = G;
#pragma unroll 8
            for (int i = 0; i < k; above += Q - ++i) entry -= above[k] * above[j];
            row[j] = entry;
        }
        Team::sync();
        const Real scale = row[k] <= NEGLIGIBLE_SQUARE ? 0 : rsqrt(row[k]);
        Team::sync();
        for (int j = k + Team::lane(); j < Q; j += Team::SIZE) row[j] *= scale;
        Team::sync();
    }
    for (int j = P + Team::lane(); TAILS && j < Q; j += Team::SIZE) {
        Real left = G[row_start(Q, j) + j];
        for (int i = 0; i < P; ++i) left -= G[row_start(Q, i) + j] * G[row_start(Q, i) + j];
        G[row_start(Q, j) + j] = left < 0 ? 0 : sqrt(left);
    }
    Team::sync();
}

// `factor.scale` holds the column norms. An aliased column has scale 0, and zeros in its row and column of R^-1.
template <class Team>
struct Solver {
    Triangle& triangle;
    Factor& factor;
    Model& model;

    __device__ Real& R(int i, int j) const { return triangle.entries[row_start(Q, i) + j]; }

    // Column j of R^-1; for j = P the coefficients, and for j = P + 1 those of the column of ones.
    __device__ Real& solved(int i, int j) const {
        return j < P ? factor.inverse[row_start(P, i) + j] : j == P ? model.coef[i] : model.spare[i];
    }

    __device__ Real column_norm(int j) const {
        Real square = 0;
#pragma unroll 8
        for (int i = 0; i <= j; ++i) square += R(i, j) * R(i, j);
        return sqrt(square);
    }

    // Deletes column j from the models where `leaves` holds: Givens rotations annihilate row j against the rows below.
    // A team with nothing to delete passes j = P, and only takes part in the barriers.
    __device__ void drop(int j, Flag leaves) const {
        for (int k = Team::ALONE ? j + 1 : 1; k < P; ++k) {
            const Flag rotates = k > j && any(leaves && factor.scale[k] > 0)
                                     ? leaves && factor.scale[k] > 0 && R(j, k) * R(j, k) >= NEGLIGIBLE_SQUARE
                                     : false;
            if (!Team::anyone(rotates)) continue;
            Real cosine = 0, sine = 0;
            if (any(rotates)) {
                const Real inverse_norm = rsqrt(R(k, k) * R(k, k) + R(j, k) * R(j, k));
                cosine = R(k, k) * inverse_norm, sine = R(j, k) * inverse_norm;
            }
            Team::sync();
            for (int m = k + Team::lane(); any(rotates) && m < Q; m += Team::SIZE) {
                const Real kept = R(k, m), leaving = R(j, m);
                set(rotates, R(k, m), cosine * kept + sine * leaving);
                set(rotates, R(j, m), cosine * leaving - sine * kept);
            }
            Team::sync();
        }
        for (int m = P + Team::lane(); j < P && m < Q; m += Team::SIZE)
            set(leaves, R(m, m), sqrt(R(m, m) * R(m, m) + R(j, m) * R(j, m))), set(leaves, R(j, m), 0);
        Team::sync();
        if (j < P && Team::lane() == 0) set(leaves, factor.scale[j], 0);
        Team::sync();
    }

    // Back substitution for column j of `solved`. Returns its squared norm as if X had unit-norm columns.
    __device__ __forceinline__ Real substitute(int j, const Real* reciprocal) const {
        constexpr bool HELD = NARROW || Team::ALONE;
        Real held[HELD ? P : 1], length = 0;
        Real* column = &solved(0, j);
        const auto x = [&](int i) -> Real& { return HELD ? held[HELD ? i : 0] : column[j < P ? row_start(P, i) : i]; };
        const int last = NARROW ? P - 1 : min(j, P - 1);
#pragma unroll UNROLL
        for (int i = last; i >= 0; --i) {
            Real value = j < P ? Real(i == j ? 1.0 : 0.0) : R(i, j);
            if constexpr (NARROW) {
#pragma unroll
                for (int k = P - 1; k >= 0; --k)
                    if (k > i) value -= R(i, k) * x(k);
            } else if constexpr (PACK > 1) {
                for (int k = last; k > i; --k) value -= R(i, k) * x(k);
            } else if constexpr (Team::ALONE) {
                ANY_ORDER
                const Real* row = &R(i, 0);
                const int end = any(reciprocal[i] != 0) ? last + 1 : 0;
                Real sum = 0;
                IN_VECTORS
                for (int k = i + 1; k < end; ++k) sum += row[k] * held[k];
                value -= sum;
            } else {
                // Eight terms are fetched before any is used, since each may have to come from device memory.
                int k = last;
                for (; k - 8 >= i; k -= 8) {
                    Real entries[8], known[8];
#pragma unroll
                    for (int t = 0; t < 8; ++t) entries[t] = R(i, k - t), known[t] = x(k - t);
#pragma unroll
                    for (int t = 0; t < 8; ++t) value -= entries[t] * known[t];
                }
                for (; k > i; --k) value -= R(i, k) * x(k);
            }
            x(i) = value *= reciprocal[i];
            length += (value * factor.scale[i]) * (value * factor.scale[i]);
        }
#pragma unroll UNROLL
        for (int i = 0; HELD && i <= last; ++i)
            if (i <= j) solved(i, j) = x(i);
        return length;
    }

    // Inverts R, deleting from first to last each column that is within `tol` of dependence on those before it
    // (is_aliased). Returns the squared Frobenius norm of the inverse as if X had unit-norm columns.
    //
    // Column j of the inverse depends only on columns 0..j of R. So a wide model is inverted BATCH columns at a time,
    // and a deletion repeats only the batch that it is in.
    __device__ Real invert(double tol, Flag usable) const {
        constexpr int BATCH = NARROW ? Q : Team::SIZE;
        Real* reciprocal = factor.unscaled_stderr;  // free until the inverse is known
        Real earlier_square = 0, rank = 0;        // of the batches so far
#pragma unroll 1
        for (int first = 0;;) {
            const int end = min(first + BATCH, Q);
            for (int j = first + Team::lane(); j < min(end, P); j += Team::SIZE)
                reciprocal[j] = factor.scale[j] > 0 && R(j, j) * R(j, j) >= NEGLIGIBLE_SQUARE ? 1 / R(j, j) : 0;
            Team::sync();
            Real frobenius = earlier_square, kept = rank;
            Whole first_aliased = P, first_surplus = P;
#pragma unroll 1
            for (int j = first + Team::lane(); j < end; j += Team::SIZE) {
                const Real length = substitute(j, reciprocal);
                if (j >= P) continue;
                const Flag counts = factor.scale[j] > 0 && usable;
                if (!any(counts)) continue;
                set(counts, frobenius, frobenius + length);
                set(counts && (reciprocal[j] == 0 || is_aliased(length, tol)), first_aliased, min(first_aliased, j));
            }
            first_aliased = Team::least(first_aliased);
            if (any(usable && triangle.nobs < P)) {
                for (int j = first; j < min(end, P) && any(first_surplus == P); ++j) {
                    const Flag counts = factor.scale[j] > 0 && usable;
                    set(counts && kept == triangle.nobs && first_surplus == P, first_surplus, j);
                    kept += one_if(counts);
                }
            }
            Team::sync();
            if (!Team::anyone(min(first_aliased, first_surplus) < P)) {
                if (end == Q) return Team::sum(frobenius);
                first = end, earlier_square = frobenius, rank = kept;
                continue;
            }
            // Once the rank equals the number of rows, all later columns are aliased.
            const Flag saturated = first_surplus <= first_aliased;
            for (int j = least_of(first_surplus) + Team::lane(); any(saturated) && j < P; j += Team::SIZE)
                set(saturated && j >= first_surplus, factor.scale[j], 0);
            Team::sync();
            const Whole leaving = saturated ? P : first_aliased;
            drop(least_of(leaving), leaving == least_of(leaving));
        }
    }

    // Fills `factor` and `model`, and destroys R. The whole team calls, and may read them on return.
    __device__ void solve(const Settings& settings, Index index, double from_gram) const {
        const int lane = Team::lane();
        Real lowest = infinity(), highest = 0;
        for (int j = lane; j < Q; j += Team::SIZE) {
            const Real norm = column_norm(j);
            (j < P ? factor.scale[j] : j == P ? model.estimate.response : factor.ones) = norm;
            highest += norm;
            set(norm > 0 || triangle.tiny > 0, lowest, fmin(lowest, norm));
        }
        const Real row_status = data_status(triangle.nobs, triangle.invalid, Team::least(lowest), Team::sum(highest),
                                            settings.min_rows, settings.in_range);
        Team::sync();
        for (int j = 0; settings.dropped && j < P; ++j) {
            const Flag leaves = whole_at(settings.dropped, index * P + j) != 0;
            if (Team::anyone(leaves)) drop(any(leaves) ? j : P, leaves);
        }
        const Real frobenius = sqrt(invert(settings.tol, row_status == OK));

        const Real response = model.estimate.response, ones = factor.ones;
        Real rank = 0, ones_size = 0, cross = 0;
        for (int i = lane; i < P; i += Team::SIZE) {
            Real square = 0;
#pragma unroll 8
            for (int j = i; j < P; ++j) square += solved(i, j) * solved(i, j);
            factor.unscaled_stderr[i] = sqrt(square);
            model.estimate.low[i] = model.estimate.moved[i] = 0;
            rank += one_if(factor.scale[i] > 0);
            ones_size += fabs(model.spare[i]) * factor.scale[i];
            cross += R(i, P) * R(i, P + 1);
        }
        rank = Team::sum(rank), ones_size = Team::sum(ones_size);
        const FactorSummary summary = {Real(P), rank, frobenius, ones, R(P + 1, P + 1), ones_size, Real(from_gram)};
        const DesignDiagnosis design = diagnose_design(row_status, summary, settings.tol);
        cross = Team::sum(cross);
        const Real center = design.constant != 0 ? cross / (ones * ones) : 0;
        Real explained = 0;
        for (int i = lane; i < P; i += Team::SIZE) {
            const Real part = R(i, P) - center * R(i, P + 1);
            explained += part * part;
        }
        explained = Team::sum(explained);
        const Real size = size_of_terms<Team>(factor, model.coef, response);
        const Assessment assessment =
            assess_solve(design, R(P, P), size, triangle.nobs - rank, settings.refine, from_gram);
        model.conclude<Team>(assessment, factor);
        if (lane == 0) {
            factor.status = design.status, factor.constant = design.constant, factor.contraction = design.contraction;
            factor.rank = rank, factor.frobenius = frobenius;
            factor.nobs = triangle.nobs, factor.log_weights = triangle.log_weights;
            model.estimate.center = center;
            model.estimate.total = total_norm(explained + R(P, P) * R(P, P), response * response, FIRST_PASS_NOISE);
        }
        Team::sync();
    }
};
