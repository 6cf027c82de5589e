// Newton's direction for each problem that is TURNING, and every problem's next trial point: one team a problem.
// Problems need different numbers of factorisations, so a team is one thread or whole warps, and branches freely.
#include "optimization/descent.cuh"
#include "common/scratch.cuh"

constexpr int SIZE = VectorTeam::SIZE;
static_assert(SIZE == 1 || SIZE >= 32);

__device__ inline void meet() {
    if constexpr (SIZE > 1) VectorTeam::sync();
}

// Cholesky's L by columns, so that lanes read neighbouring rows. Row WIDTH is L^-1 (-gradient).
struct Factor {
    double column[WIDTH][WIDTH + 1], solution[WIDTH];
};

struct Measures {
    double slope, weight;
};

struct System {
    const double *hessian, *gradient;
    Factor& L;

    // A zero gives way to the least that its row could bear, or else to the largest of the others.
    __device__ double diagonal(int j) const {
        double entry = fabs(hessian[j * (WIDTH + 1)]);
        if (entry > 0) return entry;
        double largest = 0;
        for (int k = 0; k < WIDTH; ++k) {
            const double mixed = fabs(hessian[j * WIDTH + k]), other = fabs(hessian[k * (WIDTH + 1)]);
            entry = fmax(entry, other > 0 ? mixed * mixed / other : mixed);
            largest = fmax(largest, other);
        }
        return entry > 0 ? entry : largest > 0 ? largest : 1;
    }

    // Returns the number of good pivots. Only the columns before the first bad one mean anything.
    __device__ int factor(Shift shift) const {
        for (int j = 0; j < WIDTH; ++j) {
            meet();
            for (int i = j + VectorTeam::lane(); i <= WIDTH; i += SIZE) {
                double entry = i < WIDTH ? hessian[j * WIDTH + i] : -gradient[j];
                if (i == j) entry += shift.relative * diagonal(j) + shift.damping;
                for (int k = 0; k < j; ++k) entry -= L.column[k][i] * L.column[k][j];
                L.column[j][i] = entry;
            }
            meet();
            const double pivot = L.column[j][j];
            meet();
            if (!(pivot > 0 && pivot < infinity())) return j;
            const double scale = 1 / sqrt(pivot);
            for (int i = j + VectorTeam::lane(); i <= WIDTH; i += SIZE) L.column[j][i] *= scale;
        }
        meet();
        return WIDTH;
    }

    // The Newton direction if every pivot was good; else one whose curvature is the first bad pivot.
    // A lane may then read its own entries of `solution`.
    __device__ void substitute(int good) const {
        for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE)
            L.solution[i] = i < good ? L.column[i][good] : i == good ? -1 : 0;
        for (int j = good - 1; j >= 0; --j) {
            if (j % SIZE == VectorTeam::lane()) L.solution[j] /= L.column[j][j];
            meet();
            for (int i = VectorTeam::lane(); i < j; i += SIZE) L.solution[i] -= L.column[i][j] * L.solution[j];
        }
    }

    __device__ Measures measure() const {
        double slope = 0, weight = 0;
        for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) {
            slope += gradient[i] * L.solution[i];
            weight += diagonal(i) * L.solution[i] * L.solution[i];
        }
        return {VectorTeam::sum(slope), VectorTeam::sum(weight)};
    }
};

// Whether the undamped step is short in every parameter.
__device__ bool is_close(const Search& s, const Limits& limits, const System& system, const double* x,
                         const double* extent) {
    if (system.factor(least_shift(limits)) < WIDTH) return false;
    system.substitute(WIDTH);
    const double gain = fabs(system.measure().slope);
    double far = 0;
    for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE)
        far += is_far(s, limits, gain, x[i], system.L.solution[i], extent[i]);
    return VectorTeam::sum(far) == 0;
}

__device__ Search turn(const Search& s, const Limits& limits, const System& system, const double* x,
                       double* direction) {
    double bad = 0, least = infinity();
    for (int i = VectorTeam::lane(); i < WIDTH * WIDTH; i += SIZE) bad += !isfinite(system.hessian[i]);
    for (int j = VectorTeam::lane(); j < WIDTH; j += SIZE) least = fmin(least, system.diagonal(j));
    const bool finite = VectorTeam::sum(bad) == 0;
    least = VectorTeam::least(least);

    const Shift weakened = {-margin(s, limits), 0}, strengthened = {margin(s, limits), 0};
    const bool firm = system.factor(weakened) == WIDTH;
    const bool probes = !firm && is_stationary(s, limits);
    int good = firm ? WIDTH : system.factor(strengthened);
    const bool convex = good == WIDTH, bends = !convex && !probes;
    Measures bent = {};
    if (bends) {  // `direction` holds one of negative curvature for now
        system.substitute(good);
        bent = system.measure();
        for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) direction[i] = system.L.solution[i];
    }

    Shift shift = first_shift(s, limits, least);
    good = system.factor(probes ? weakened : shift);
    if (good < WIDTH && finite && !probes) {
        for (int tries = 0; tries < MOST_SHIFTS && good < WIDTH; ++tries)
            good = system.factor(shift = next_shift(shift, limits, least));
        good = system.factor(safe_shift(shift));
    }
    system.substitute(good);
    const double share = detour(system.measure().weight, bent.slope, bent.weight);

    const bool solved = finite && (probes || good == WIDTH);
    double slope = 0, square = 0, x_square = 0;
    for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) {
        double entry = solved ? system.L.solution[i] : not_a_number();
        if (bends) entry += share * direction[i];
        direction[i] = entry;
        slope += system.gradient[i] * entry;
        square += entry * entry;
        x_square += x[i] * x[i];
    }
    slope = VectorTeam::sum(slope), square = VectorTeam::sum(square), x_square = VectorTeam::sum(x_square);
    return newton_turn(s, limits, shift, firm, convex, slope, square, x_square);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    newton_step(const __grid_constant__ Problems problems, const __grid_constant__ Limits limits,
                const double* hessians, double* trials, double* overflow) {
    const Job<VectorTeam> job(blockIdx.x, problems.count);
    if (!job.stores) return;
    const long long first = job.index * WIDTH;
    const double* x = problems.x + first;
    double* direction = problems.direction + first;
    Search s = problems.load(job.index);
    if (s.stage == TURNING) {
        Factor& L = scratch<VectorTeam, Factor>(shared, overflow, blockIdx.x);
        const System system = {hessians + first * WIDTH, problems.gradient + first, L};
        s.close = is_level(s, limits) && is_close(s, limits, system, x, problems.extent + first);
        s = turn(s, limits, system, x, direction);
        if (VectorTeam::lane() == 0) problems.store(job.index, s);
    }
    for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) trials[first + i] = trial_entry(s, x[i], direction[i]);
}
