// Newton's direction for each problem that needs one, and every problem's next trial point: one team a problem.
// Problems need different numbers of factorisations, so a team is one thread or whole warps, and branches freely.
#include "optimization/descent.cuh"
#include "common/scratch.cuh"

constexpr int SIZE = VectorTeam::SIZE;
static_assert(SIZE == 1 || SIZE >= 32);

__device__ inline void sync_team() {
    if constexpr (SIZE > 1) VectorTeam::sync();
}

// Cholesky's L by columns, so that lanes read neighbouring rows. Row WIDTH is L^-1 (-gradient).
struct Factor {
    double column[WIDTH][WIDTH + 1], solution[WIDTH];
};

struct Measures {
    double slope, weight;  // of a direction d: g'd, and its squared length d' |diag H| d
};

struct System {
    const double *hessian, *gradient;
    Factor& L;

    // |H_jj|, for scaling. A zero becomes max_k H_jk^2 / |H_kk|, or else the largest diagonal entry, or else 1.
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

    // Factors the shifted Hessian. Returns the number of leading positive pivots; later columns are undefined.
    __device__ int factor(Shift shift) const {
        for (int j = 0; j < WIDTH; ++j) {
            sync_team();
            for (int i = j + VectorTeam::lane(); i <= WIDTH; i += SIZE) {
                double entry = i < WIDTH ? hessian[j * WIDTH + i] : -gradient[j];
                if (i == j) entry += shift.relative * diagonal(j) + shift.damping;
                for (int k = 0; k < j; ++k) entry -= L.column[k][i] * L.column[k][j];
                L.column[j][i] = entry;
            }
            sync_team();
            const double pivot = L.column[j][j];
            sync_team();
            if (!(pivot > 0 && pivot < infinity())) return j;
            const double scale = 1 / sqrt(pivot);
            for (int i = j + VectorTeam::lane(); i <= WIDTH; i += SIZE) L.column[j][i] *= scale;
        }
        sync_team();
        return WIDTH;
    }

    // The Newton direction if every pivot was good; else one whose curvature is the first bad pivot.
    // A lane may then read its own entries of `solution`.
    __device__ void substitute(int good) const {
        for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE)
            L.solution[i] = i < good ? L.column[i][good] : i == good ? -1 : 0;
        for (int j = good - 1; j >= 0; --j) {
            if (j % SIZE == VectorTeam::lane()) L.solution[j] /= L.column[j][j];
            sync_team();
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
__device__ bool is_close(const Search& s, const SearchOptions& options, const System& system, const double* x,
                         const double* extent) {
    if (system.factor(least_shift(options)) < WIDTH) return false;
    system.substitute(WIDTH);
    const double gain = fabs(system.measure().slope);
    double far = 0;
    for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE)
        far += is_far(s, options, gain, x[i], system.L.solution[i], extent[i]);
    return VectorTeam::sum(far) == 0;
}

__device__ Search choose_direction(const Search& s, const SearchOptions& options, const System& system, const double* x,
                       double* direction) {
    double bad = 0, least = infinity();
    for (int i = VectorTeam::lane(); i < WIDTH * WIDTH; i += SIZE) bad += !isfinite(system.hessian[i]);
    for (int j = VectorTeam::lane(); j < WIDTH; j += SIZE) least = fmin(least, system.diagonal(j));
    const bool finite = VectorTeam::sum(bad) == 0;
    least = VectorTeam::least(least);

    const Shift weakened = {-margin(s, options), 0}, strengthened = {margin(s, options), 0};
    const bool strictly_convex = system.factor(weakened) == WIDTH;
    int good = strictly_convex ? WIDTH : system.factor(strengthened);
    const bool convex = good == WIDTH;
    Measures curved = {};
    if (!convex) {  // `direction` holds one of negative curvature for now
        system.substitute(good);
        curved = system.measure();
        for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) direction[i] = system.L.solution[i];
    }

    Shift shift = first_shift(s, options, least);
    good = system.factor(shift);
    if (good < WIDTH && finite) {
        for (int tries = 0; tries < MOST_SHIFTS && good < WIDTH; ++tries)
            good = system.factor(shift = next_shift(shift, options, least));
        good = system.factor(safe_shift(shift));
    }
    system.substitute(good);
    const double share = negative_curvature_share(system.measure().weight, curved.slope, curved.weight);

    const bool solved = finite && good == WIDTH;
    double slope = 0, square = 0, x_square = 0;
    for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) {
        double entry = solved ? system.L.solution[i] : not_a_number();
        if (!convex) entry += share * direction[i];
        direction[i] = entry;
        slope += system.gradient[i] * entry;
        square += entry * entry;
        x_square += x[i] * x[i];
    }
    slope = VectorTeam::sum(slope), square = VectorTeam::sum(square), x_square = VectorTeam::sum(x_square);
    return newton_next_search(s, options, shift, strictly_convex, convex, slope, square, x_square);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    newton_step(const __grid_constant__ Problems problems, const __grid_constant__ SearchOptions options,
                const double* hessians, double* trials, double* overflow) {
    const Job<VectorTeam> job(blockIdx.x, problems.count);
    if (!job.stores) return;
    const long long first = job.index * WIDTH;
    const double* x = problems.x + first;
    double* direction = problems.direction + first;
    Search s = problems.load(job.index);
    if (s.stage == NEEDS_DIRECTION) {
        Factor& L = scratch<VectorTeam, Factor>(shared, overflow, blockIdx.x);
        const System system = {hessians + first * WIDTH, problems.gradient + first, L};
        s.close = has_small_gradient(s, options) && is_close(s, options, system, x, problems.extent + first);
        s = choose_direction(s, options, system, x, direction);
        if (VectorTeam::lane() == 0) problems.store(job.index, s);
    }
    for (int i = VectorTeam::lane(); i < WIDTH; i += SIZE) trials[first + i] = trial_entry(s, x[i], direction[i]);
}
