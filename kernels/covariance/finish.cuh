// From the meat M = U'U to the covariance's square root B U' and the standard errors.
#include "least_squares/solve.cuh"
#include "covariance/fitted.cuh"
#include "traced.h"

// The results, by model number. A `cov_root` is P records, one for each row.
struct Covariance {
    Records<Vector> cov_root, standard_error;
    double* clusters;
    bool* needs_qr;
};

// M is the leading P x P block of `sum`, whose other entries are zero. `sum.nobs` counts any clusters.
struct Meat {
    Triangle sum, shifted;

    // Destroys M. The whole team calls, after it has synchronised.
    template <class Team>
    __device__ void finish(const BreadRoot& root, const Fitted& fitted, Index model, const Covariance& result, bool stores) {
        const Flag conditioned = fitted.is_dependent ? true : is_well_conditioned<Team>(root);
        cholesky<Team, false>(sum.entries);
        if (!stores) return;
        const Real nobs = fitted.nobs.at(model), clusters = fitted.is_clustered ? sum.nobs : nobs;
        const Real scale = root_scale(fitted.unit.at(model), fitted.coef.at(model), nobs, fitted.rank.at(model), clusters,
                                      fitted.adjusts_df, fitted.lags);
        if (fitted.is_clustered && Team::lane() == 0) Doubles(result.clusters, model).put(0, clusters);
        auto&& errors = output(result.standard_error[model]);
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            auto&& row = output(result.cov_root[model * P + j]);
            for (int k = 0; k < P; ++k)
                row.at[k] = scale * product(root.row(j), sum.entries + row_start(Q, k), max(root.first_column(j), k));
            errors.at[j] = isnan(fitted.standard_error.at(model, j)) ? not_a_number() : length(row);
        }
        const Flag needs_qr = !conditioned && scale > 0;
        for (int job = 0; Team::lane() == 0 && job < PACK; ++job) result.needs_qr[nth(model, job)] = nth(needs_qr, job);
    }

  private:
    // Whether M, scaled to a unit diagonal, has no eigenvalue under LEAST_EIGENVALUE: that is, whether it stays positive
    // definite when its diagonal shrinks by that share. Columns in which B is zero, as aliased ones are, are left out.
    template <class Team>
    __device__ Flag is_well_conditioned(const BreadRoot& root) {
        for (int at = Team::lane(); at < row_start(Q, P) + P; at += Team::SIZE) shifted.entries[at] = sum.entries[at];
        Team::sync();
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            Flag is_zero = true;
            for (int i = root.last_row(j); i >= 0 && any(is_zero); --i) is_zero &= root.row(i)[j] == 0;
            Real& diagonal = shifted.entries[row_start(Q, j) + j];
            diagonal = is_zero ? 1 : diagonal * (1 - LEAST_EIGENVALUE);
        }
        Team::sync();
        cholesky<Team, false>(shifted.entries);
        Flag definite = true;
        for (int j = 0; j < P; ++j) definite &= shifted.entries[row_start(Q, j) + j] > 0;
        return definite;
    }

    // The inner product of entries `from` up to P. A pack's order is fixed, so that its width changes no bit.
    __device__ static Real product(const Real* a, const Real* b, int from) {
        Real total = 0;
        if constexpr (PACK > 1) {
            for (int i = from; i < P; ++i) total += a[i] * b[i];
        } else {
            ANY_ORDER
            for (int i = from; i < P; ++i) total += a[i] * b[i];
        }
        return total;
    }

    // The Euclidean norm, with the entries scaled so that their squares are in range.
    __device__ static Real length(const Vector& vector) {
        Real peak = 1e-300, square = 0;
        for (int k = 0; k < P; ++k) set(fabs(vector.at[k]) > peak, peak, fabs(vector.at[k]));
        set(peak > 1e300, peak, 1e300);
        const Real shrink = 1 / peak;
        for (int k = 0; k < P; ++k) square += (vector.at[k] * shrink) * (vector.at[k] * shrink);
        return peak * sqrt(square);
    }
};
