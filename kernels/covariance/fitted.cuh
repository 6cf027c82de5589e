// What a sandwich covariance B M B' reads of a batch of fits. B is a square root of the bread: B B' = (X'WX)^-1.
#include "least_squares/solution.cuh"

// An array with one row of adjacent doubles for each model. `step` is in bytes, and is 0 if all models share a row.
struct PerModel {
    const double* first;
    long long step;

    __device__ Address of(Index model) const { return address(first, model * step); }
    __device__ Real at(Index model, int j = 0) const { return read<double>(of(model) + 8ll * j); }

    // The whole team calls, and synchronises before it reads `to`.
    template <class Team, int LENGTH>
    __device__ void copy(Real (&to)[LENGTH], Index model) const {
        if constexpr (PACK > 1) read_turns<Team, double>(to, of(model), 8, LENGTH);
        else for (int j = Team::lane(); j < LENGTH; j += Team::SIZE) to[j] = at(model, j);
    }
};

// `Fitted` in _covariance/scores.py describes the arrays, and `Estimator` the numbers.
struct Fitted {
    PerModel root, root_error, coef, low, unit, parameter, nobs, rank, scale, standard_error;
    double power, adjusts_df, lags, is_clustered, is_dependent;
};

// B: the packed upper triangle R^-1 if TRIANGULAR, or else a full matrix by rows.
struct BreadRoot {
    Real entries[TRIANGULAR ? P * (P + 1) / 2 : P * P];

    __device__ const Real* row(int i) const { return entries + (TRIANGULAR ? row_start(P, i) : i * P); }
    __device__ static int first_column(int i) { return TRIANGULAR ? i : 0; }
    __device__ static int last_row(int j) { return TRIANGULAR ? j : P - 1; }
};
