// Tests each problem's trial point, and moves to it if it is accepted: one team a problem.
#include "optimization/descent.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    line_search(const __grid_constant__ Problems problems, const __grid_constant__ SearchOptions options,
                const double* values, const double* gradients) {
    const Job<VectorTeam> job(blockIdx.x, problems.count);
    const bool waiting = job.stores && problems.stage(job.index) < NEEDS_DIRECTION;
    if (!VectorTeam::anyone(waiting)) return;

    const long long first = job.index * WIDTH;
    const double *found = gradients + first, *direction = problems.direction + first, *metric = problems.metric + first;
    double *x = problems.x + first, *gradient = problems.gradient + first, *extent = problems.extent + first;
    const int width = waiting ? WIDTH : 0;
    double slope = 0, square = 0, change = 0;
    for (int i = VectorTeam::lane(); i < width; i += VectorTeam::SIZE) {
        ANY_ORDER
        const double difference = found[i] - gradient[i];
        slope += found[i] * direction[i];
        square += found[i] * found[i];
        change += metric[i] * difference * difference;
    }
    const Search before = problems.load(job.index);
    const Trial trial = {values[job.index], VectorTeam::sum(slope), VectorTeam::sum(square), VectorTeam::sum(change)};
    VectorTeam::sync();
    if (!waiting) return;

    const Search after = trial_rule(before, options, trial);
    if (VectorTeam::lane() == 0) problems.store(job.index, after);
    if (after.moved == 0) return;
    for (int i = VectorTeam::lane(); i < WIDTH; i += VectorTeam::SIZE) {
        if (MEMORY > 0 && after.pair_scale > 0) {
            double* pair = problems.pair(job.index, int(before.pairs));
            pair[i] = after.pair_scale * (before.step * direction[i]);
            pair[WIDTH + i] = after.pair_scale * (found[i] - gradient[i]);
        }
        x[i] = along(x[i], before.step, direction[i]);
        extent[i] = fmax(extent[i], fabs(x[i]));
        gradient[i] = found[i];
    }
}
