// Cholesky of a Gram matrix in two doubles, rounded to the R factor that Householder QR would give. A row of R whose
// pivot is within rounding of zero becomes zero.
#include "least_squares/cross.cuh"
#include "rules.h"

struct CrossFactor {
    Cross R;

    // The whole team calls, and may read the result on return. Only the first WIDTH columns are factored.
    template <class Team, int WIDTH = Q>
    __device__ Triangle& of(const Cross& cross) {
        const auto store = [&](int i, int j, Pair value) {
            R.hi[row_start(Q, i) + j] = value.hi, R.lo[row_start(Q, i) + j] = value.lo;
        };
#pragma unroll 1
        for (int k = 0; k < WIDTH; ++k) {
            const int end = k < P ? WIDTH : k + 1;  // of y and the ones, only the residual norms are kept
            for (int j = k + Team::lane(); j < end; j += Team::SIZE) {
                const Pair own = entry_of(cross, k, j);
                TwoDoubleSum left = {own.hi, own.lo};
#pragma unroll 2
                for (int i = 0, at = 0; i < min(k, P); at += Q - ++i)
                    add_pair_product(left, {-R.hi[at + k], -R.lo[at + k]}, {R.hi[at + j], R.lo[at + j]});
                store(k, j, two_sum(left.hi, left.lo));
            }
            Team::sync();
            const Pair pivot = entry_of(R, k, k), rough = {rsqrt(pivot.hi), 0};
            const Real original = entry_of(cross, k, k).hi;
            const Flag vanishes = isfinite(original) && resolved_square(pivot.hi, sqrt(original) / 4) == 0;
            if (k >= P) {  // no later row depends on these, so one double is enough
                Team::sync();
                if (Team::lane() == 0) store(k, k, {vanishes ? 0 : sqrt(pivot.hi), 0});
                continue;
            }
            // One Newton step takes the reciprocal root to two doubles.
            const Pair square = pair_product(pivot, two_product(rough.hi, rough.hi));
            const Pair scale = {rough.hi, rough.hi * (__dsub_rn(1, square.hi) - square.lo) / 2};
            Team::sync();
            for (int j = k + Team::lane(); j < end; j += Team::SIZE) {
                const Pair entry = pair_product(entry_of(R, k, j), scale);
                store(k, j, {vanishes ? 0 : entry.hi, vanishes ? 0 : entry.lo});
            }
            Team::sync();
        }
        for (int k = Team::lane(); k < TALLIES; k += Team::SIZE) R.hi[ENTRIES + k] = cross.hi[ENTRIES + k];
        if (Team::lane() == 0) R.hi[row_start(Q, P) + P + 1] = 0;
        Team::sync();
        return (Triangle&)R.hi;
    }
};
