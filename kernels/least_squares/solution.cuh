// Solution is a batch of fits in device memory, and Model a team's working copy of one of them.
#include "common/team.cuh"
#include "common/packed.cuh"
#include "records.h"
#include "rules.h"

// Loops over columns are unrolled, with their values in registers, up to this many columns. More would take
// seconds to compile.
constexpr bool NARROW = P <= 32 && !ON_HOST;
constexpr int UNROLL = NARROW ? 32 : 1;

struct Vector { Real at[P]; };

struct Model {
    Real coef[P], standard_error[P];
    Estimate estimate;
    Real status;
    Real spare[P];

    // Stores the status, the residual norms and the standard errors that an assessment gives, if the model is `active`.
    template <class Team>
    __device__ void conclude(const Assessment& assessment, const Factor& factor, Flag active = true) {
        for (int j = Team::lane(); j < P; j += Team::SIZE)
            set(active, standard_error[j], factor.scale[j] > 0 ? factor.unscaled_stderr[j] * assessment.sigma : not_a_number());
        if (Team::lane() > 0) return;
        set(active, status, assessment.status), set(active, estimate.rss, assessment.rss);
        set(active, estimate.residual, assessment.residual), set(active, estimate.step, assessment.step);
    }
};

struct Solution {
    Records<Vector> coef, standard_error;
    Records<Estimate> estimates;
    signed char *status, *seen;  // seen[code] is set once any model has had that status
    Records<Factor> factors;
    long long factor_step;  // 0 when all models share one design

    __device__ decltype(auto) factor(Index index) const { return factors[index * factor_step]; }

    // On the CPU, starts to fetch the memory that a pack's results will be stored in, while they are computed.
    template <class Pack>
    __device__ void reserve(Pack index) const {
        if constexpr (PACK > 1 && P <= 24) {
            coef[index].reserve(), standard_error[index].reserve(), estimates[index].reserve();
            if (P <= 8 && factor_step) factors[index].reserve();
        }
    }

    template <class Team>
    __device__ void load(Index index, Model& model) const {
        Team::copy((Vector&)model.coef, coef[index]);
        // A pack of models is stored whole, so those that do not change must keep their standard errors.
        if constexpr (PACK > 1) Team::copy((Vector&)model.standard_error, standard_error[index]);
        Team::copy(model.estimate, estimates[index]);
        if (Team::lane() == 0) model.status = real(whole_at(status, index));
        Team::sync();
    }

    template <class Team>
    __device__ void store(Index index, const Model& model) const {
        const Whole code = truncated(model.status);
        const Flag failed = code == TOO_FEW_ROWS || code == INVALID_DATA;
        auto &&values = output(coef[index]), &&errors = output(standard_error[index]);
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            values.at[j] = failed ? not_a_number() : model.coef[j];
            errors.at[j] = failed ? not_a_number() : model.standard_error[j];
        }
        Team::copy(estimates[index], model.estimate);
        if (Team::lane() == 0) report(index, code);
    }

    __device__ void report(Index index, Whole codes) const {
        for (int job = 0; job < PACK; ++job) {
            const int code = status[nth(index, job)] = nth(codes, job);
            if (code != OK && !seen[code]) seen[code] = 1;
        }
    }
};

// |y| + sum |b_j| |x_j|: the size of what cancels in the residuals.
template <class Team>
__device__ Real size_of_terms(const Factor& factor, const Real* coef, Real response) {
    Real size = 0;
    for (int j = Team::lane(); j < P; j += Team::SIZE) size += fabs(coef[j]) * factor.scale[j];
    return response + Team::sum(size);
}
