// L-BFGS's direction for each problem that needs one, and every problem's next trial point: one team a problem.
#include "optimization/descent.cuh"

constexpr int PER_LANE = ceil_div(WIDTH, VectorTeam::SIZE);
constexpr bool IN_REGISTERS = PER_LANE <= 8;
constexpr int UNROLLED_ENTRIES = IN_REGISTERS ? PER_LANE : 4, UNROLLED_PAIRS = MEMORY <= 20 ? MEMORY : 1;

// Calls `visit(k, i)` for the lane's kth entry, which is entry i of the vector.
template <class Visit>
__device__ void each_entry(bool wanted, Visit visit) {
    if (!wanted) return;
#pragma unroll UNROLLED_ENTRIES
    for (int k = 0; k < PER_LANE; ++k) {
        const int i = k * VectorTeam::SIZE + VectorTeam::lane();
        if (i < WIDTH) visit(k, i);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    two_loop(const __grid_constant__ Problems problems, const __grid_constant__ SearchOptions options, double* trials) {
    const Job<VectorTeam> job(blockIdx.x, problems.count);
    const long long first = job.index * WIDTH;
    const double *x = problems.x + first, *gradient = problems.gradient + first;
    const double *extent = problems.extent + first, *metric = problems.metric + first;
    double* direction = problems.direction + first;
    Search s = problems.load(job.index);
    const bool needs_direction = job.stores && s.stage == NEEDS_DIRECTION;

    if (VectorTeam::anyone(needs_direction)) {
        // A lane keeps to its own entries, so only the sums are collective.
        double held[IN_REGISTERS ? PER_LANE : 1], shares[MEMORY];
        const auto q = [&](int k, int i) -> double& { return IN_REGISTERS ? held[k] : direction[i]; };
        const auto dot = [&](bool wanted, const double* vector) {
            double sum = 0;
            each_entry(wanted, [&](int k, int i) { ANY_ORDER sum += vector[i] * q(k, i); });
            return VectorTeam::sum(sum);
        };
        const int pairs = needs_direction ? int(s.pairs) : 0;

        each_entry(needs_direction, [&](int k, int i) { q(k, i) = -gradient[i]; });
#pragma unroll UNROLLED_PAIRS
        for (int age = 0; age < MEMORY; ++age) {
            const double* pair = problems.pair(job.index, max(pairs - 1 - age, 0));
            const double share = shares[age] = dot(age < pairs, pair);
            each_entry(age < pairs, [&](int k, int i) { q(k, i) -= share * pair[WIDTH + i]; });
        }
        double square = 0;
        each_entry(needs_direction && pairs == 0, [&](int k, int i) { square += metric[i] * q(k, i) * q(k, i); });
        const double scale = first_scale(s, VectorTeam::sum(square));
        each_entry(needs_direction, [&](int k, int i) { q(k, i) *= scale * metric[i]; });
#pragma unroll UNROLLED_PAIRS
        for (int age = MEMORY - 1; age >= 0; --age) {
            const double* pair = problems.pair(job.index, max(pairs - 1 - age, 0));
            const double share = shares[age] - dot(age < pairs, pair + WIDTH);
            each_entry(age < pairs, [&](int k, int i) { q(k, i) += share * pair[i]; });
        }
        const double slope = dot(needs_direction, gradient);
        each_entry(needs_direction && IN_REGISTERS, [&](int k, int i) { direction[i] = q(k, i); });
        s = problems.load(job.index);  // again, so that its fields hold no registers during the recursion
        double far = 0;
        const int checked = needs_direction && has_small_gradient(s, options) ? WIDTH : 0;
#pragma unroll 1  // it seldom runs, and must not take registers from the recursion
        for (int i = VectorTeam::lane(); i < checked; i += VectorTeam::SIZE)
            far += is_far(s, options, fabs(slope), x[i], direction[i], extent[i]);
        far = VectorTeam::sum(far);
        s.close = far == 0 && pairs > 0;
        if (needs_direction) s = lbfgs_next_search(s, options, slope);
        VectorTeam::sync();
        if (needs_direction && VectorTeam::lane() == 0) problems.store(job.index, s);
    }
    each_entry(job.stores, [&](int, int i) { trials[first + i] = trial_entry(s, x[i], direction[i]); });
}
