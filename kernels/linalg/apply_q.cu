// Q v or Q'v, from LAPACK's reflectors: one team a vector.
#include "common/team.cuh"
#include "common/operand.cuh"

struct Reflections {
    Batch batch;
    Operand reflectors, tau, v;
    long long n, steps, count, transpose;
};

extern "C" __global__ void __launch_bounds__(THREADS) apply_q(const __grid_constant__ Reflections task, double* out) {
    const Job<VectorTeam> job(blockIdx.x, task.count);
    const char *reflectors = task.batch.locate(task.reflectors, job.index), *v = task.batch.locate(task.v, job.index);
    const char* tau = task.batch.locate(task.tau, job.index);
    // A lane keeps to its own entries, so only the sums are collective.
    double* z = out + job.index * task.n;
    const long long n = job.stores ? task.n : 0;
    for (long long i = VectorTeam::lane(); i < n; i += VectorTeam::SIZE) z[i] = read<VType>(v + i * task.v.row);
    for (long long step = 0; step < task.steps; ++step) {
        const long long k = task.transpose ? step : task.steps - 1 - step;
        const char* column = reflectors + k * task.reflectors.column;
        const auto reflector = [&](long long i) { return i == k ? 1 : read<double>(column + i * task.reflectors.row); };
        double dot = 0;
        for (long long i = VectorTeam::lane(); i < n; i += VectorTeam::SIZE)
            if (i >= k) dot += reflector(i) * z[i];
        dot = VectorTeam::sum(dot) * read<double>(tau + k * task.tau.row);
        for (long long i = VectorTeam::lane(); i < n; i += VectorTeam::SIZE)
            if (i >= k) z[i] -= dot * reflector(i);
    }
}
