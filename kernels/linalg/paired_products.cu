// Chosen entries of a matrix product: out[w, k] = sum over i of left[w, lefts[k], i] right[rights[k], i].
//
// The rows are contiguous. A team keeps 32 partial sums of each word on either device.
#include "config.h"
#include "common/team.cuh"

constexpr int RUN = 32 / PairTeam::SIZE;

struct Factors {
    const double* left;
    const RightType* right;
    long long word_step, left_step, right_step, length;  // in entries
};

extern "C" __global__ void __launch_bounds__(THREADS)
    paired_products(const __grid_constant__ Factors factors, const long long* __restrict__ lefts,
                    const long long* __restrict__ rights, long long count, double* out) {
    const Job<PairTeam> job(blockIdx.x, count);
    const double* left = factors.left + lefts[job.index] * factors.left_step;
    const RightType* right = factors.right + rights[job.index] * factors.right_step;
    double sums[WORDS][RUN] = {}, rest[WORDS] = {};
    long long first = PairTeam::lane();
    for (; first + RUN <= factors.length; first += 32) {
#pragma unroll ROWS_AT_ONCE
        for (int k = 0; k < WORDS * RUN; ++k)
            sums[k / RUN][k % RUN] += left[k / RUN * factors.word_step + first + k % RUN] * __ldg(right + first + k % RUN);
    }
    for (; first < factors.length; ++first)
        for (int word = 0; word < WORDS; ++word) rest[word] += left[word * factors.word_step + first] * __ldg(right + first);
#pragma unroll ROWS_AT_ONCE
    for (int k = 0; k < WORDS * RUN; ++k) rest[k / RUN] += sums[k / RUN][k % RUN];
    for (int word = 0; word < WORDS; ++word) {
        const double total = PairTeam::sum(rest[word]);
        if (job.stores && PairTeam::lane() == 0) out[word * count + job.index] = total;
    }
}
