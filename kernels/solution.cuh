// The state of a batch of fits in device memory, and one model's share of it while a team works on it.
#include "team.cuh"
#include "packed.cuh"
#include "records.h"
#include "rules.h"

// Loops over columns are unrolled, with their values in registers, up to this many columns. More would take
// seconds to compile.
constexpr bool NARROW = P <= 32;
constexpr int UNROLL = NARROW ? 32 : 1;

struct Model {
    double coef[P], standard_error[P];
    Estimate estimate;
    double status;
    double spare[P];

    // Records a verdict of the rules.
    template <class Team, class Verdict>
    __device__ void conclude(const Verdict& verdict, const Factor& factor) {
        for (int j = Team::lane(); j < P; j += Team::SIZE)
            standard_error[j] = factor.scale[j] > 0 ? factor.spread[j] * verdict.sigma : not_a_number();
        if (Team::lane() > 0) return;
        status = verdict.status;
        estimate.rss = verdict.rss, estimate.residual = verdict.residual, estimate.step = verdict.step;
    }
};

struct Solution {
    double *coef, *standard_error;
    Estimate* estimates;
    signed char *status, *seen;  // seen[code] is set once any model has had that status
    Factor* factors;
    long long factor_step;  // 0 when all models share one design

    __device__ Factor& factor(long long index) const { return factors[index * factor_step]; }

    template <class Team>
    __device__ void load(long long index, Model& model) const {
        for (int j = Team::lane(); j < P; j += Team::SIZE) model.coef[j] = coef[index * P + j];
        Team::copy(model.estimate, estimates[index]);
        if (Team::lane() == 0) model.status = status[index];
        Team::sync();
    }

    template <class Team>
    __device__ void store(long long index, const Model& model) const {
        const int code = int(model.status);
        const bool failed = code == TOO_FEW_ROWS || code == INVALID_DATA;
        for (int j = Team::lane(); j < P; j += Team::SIZE) {
            coef[index * P + j] = failed ? not_a_number() : model.coef[j];
            standard_error[index * P + j] = failed ? not_a_number() : model.standard_error[j];
        }
        Team::copy(estimates[index], model.estimate);
        if (Team::lane() == 0) report(index, code);
    }

    __device__ void report(long long index, int code) const {
        status[index] = code;
        if (code != OK && !seen[code]) seen[code] = 1;
    }
};

// |y| + sum |b_j| |x_j|: the size of what cancels in the residuals.
template <class Team>
__device__ double size_of_terms(const Factor& factor, const double* coef, double response) {
    double size = 0;
    for (int j = Team::lane(); j < P; j += Team::SIZE) size += fabs(coef[j]) * factor.scale[j];
    return response + Team::sum(size);
}
