// Gentleman's square-root-free Givens rotations on a banded R factor, by one thread. A row of R is a pivot d, the
// entries u after a unit diagonal, and a response z, and stands for sqrt(d) [1, u | z]. EMPTY is the tiny initial pivot
// that avoids 0 / 0; it comes from gpuaurora/_pspline/records.py.
#include "config.h"
#include "traced.h"

// A dual number, for forward-mode differentiation.
struct Dual {
    Real value, derivative;
    __device__ Dual(Real value = 0, Real derivative = 0) : value(value), derivative(derivative) {}
};
__device__ inline Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.derivative + b.derivative}; }
__device__ inline Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.derivative - b.derivative}; }
__device__ inline Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.value * b.derivative + a.derivative * b.value};
}

__device__ inline Real value_of(Real a) { return a; }
__device__ inline Real value_of(Dual a) { return a.value; }
__device__ inline Real derivative_of(Real) { return 0; }
__device__ inline Real derivative_of(Dual a) { return a.derivative; }

__device__ inline Real one_where(Flag flag, Real a) { return flag ? 1 : a; }
__device__ inline Dual one_where(Flag flag, Dual a) { return {one_where(flag, a.value), a.derivative}; }

// Divides by one number several times. The quotient rule uses the logarithmic derivative, since 1 / EMPTY^2 overflows.
template <class Number>
struct Divisor {
    Real inverse, log_derivative;
    __device__ explicit Divisor(Number by)
        : inverse(__drcp_rn(value_of(by))), log_derivative(derivative_of(by) * inverse) {}
    __device__ Real operator()(Real a) const { return a * inverse; }
    __device__ Dual operator()(Dual a) const {
        return {a.value * inverse, (a.derivative - a.value * log_derivative) * inverse};
    }
};

// The SIZE rows of R that later rotations can still change. Row i starts at active column i, and u[i][m] is its entry
// in active column m > i.
template <class Number, int SIZE>
struct ActiveRows {
    Number d[SIZE], u[SIZE][SIZE], z[SIZE];
    Number squares = 0;  // the residual sum of squares so far
    Real empty;

    __device__ explicit ActiveRows(Real empty = EMPTY) : empty(empty) {
#pragma unroll
        for (int i = 0; i < SIZE; ++i) {
            d[i] = empty, z[i] = 0;
#pragma unroll
            for (int m = 0; m < SIZE; ++m) u[i][m] = 0;
        }
    }

    // Rotates in the row sqrt(weight) [x | y], and overwrites `x`. It and the active rows must be zero from COLUMNS on.
    // A job of a pack that `rests` must pass zeros, and keeps every bit of its rows.
    template <int COLUMNS>
    __device__ void insert(Number weight, Number (&x)[SIZE], Number y, Flag rests = false) {
#pragma unroll
        for (int i = 0; i < COLUMNS; ++i) {
            const Number weighted = weight * x[i], sum = d[i] + weighted * x[i];
            const Divisor<Number> over_sum(sum);
            const Number kept = one_where(rests, over_sum(d[i])), taken = over_sum(weighted);
            d[i] = sum, weight = weight * kept;
            // Updating R from the rotated x would save a product, but is unstable where the row outweighs the pivot.
            const auto rotate = [&](Number& ours, Number& theirs) {
                const Number left = theirs - x[i] * ours;
                ours = kept * ours + taken * theirs, theirs = left;
            };
#pragma unroll
            for (int m = 0; m < COLUMNS; ++m)
                if (m > i) rotate(u[i][m], x[m]);
            rotate(z[i], y);
        }
        squares = squares + weight * y * y;
    }

    // Drops the first row, which is final, and advances by one column.
    __device__ void shift() {
#pragma unroll
        for (int i = 0; i + 1 < SIZE; ++i) {
            d[i] = d[i + 1], z[i] = z[i + 1];
#pragma unroll
            for (int m = 0; m < SIZE; ++m)
                if (m > i) u[i][m] = m + 1 < SIZE ? u[i + 1][m + 1 < SIZE ? m + 1 : m] : Number(0);
        }
        d[SIZE - 1] = empty, z[SIZE - 1] = 0;
    }
};
