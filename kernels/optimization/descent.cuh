// What the minimisers' kernels share. "traced.h" has the structs and the decisions of optimization/_rules.py.
#include "common/team.cuh"
#include "traced.h"

constexpr int FIELDS = sizeof(Search) / 8;

// As _rules.Problems, with `count` problems of WIDTH parameters and MEMORY pairs.
struct Problems {
    double *table, *x, *gradient, *direction, *extent, *metric, *history;
    long long count;

    __device__ double stage(long long problem) const { return table[problem]; }

    __device__ Search load(long long problem) const {
        Search s;
#pragma unroll
        for (int field = 0; field < FIELDS; ++field) ((double*)&s)[field] = table[field * count + problem];
        return s;
    }

    // One lane calls, once every lane of its team has loaded.
    __device__ void store(long long problem, const Search& s) const {
#pragma unroll
        for (int field = 0; field < FIELDS; ++field) table[field * count + problem] = ((const double*)&s)[field];
    }

    // The move s of the pair with this number. Its change of gradient y follows.
    __device__ double* pair(long long problem, int number) const {
        return history + (problem * MEMORY + number % max(MEMORY, 1)) * 2 * WIDTH;
    }
};

// A move must land on the very point that was tried, so both are rounded here, in one way.
__device__ inline double along(double x, double step, double direction) { return fma(step, direction, x); }

// An entry of the point to evaluate next. A problem that is not searching stays where it is.
__device__ inline double trial_entry(const Search& s, double x, double direction) {
    return s.stage < NEEDS_DIRECTION ? along(x, s.step, direction) : x;
}
