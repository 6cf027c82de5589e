// Reduces the rows of a few arrays of one shape, a segment to each warp. The host combines the segments.
#include "config.h"

enum { EXTREMES, NORM, DOT };  // the values of KIND. DOT is with the first array.
using Warp = Team<1, 32>;

struct Arrays {
    long long jobs, rows, length, segments;
    const double* data[MOST_ARRAYS];
};

// The maximum. Unlike fmax, it propagates NaN.
struct Highest {
    __device__ double operator()(double a, double b) const { return b > a || b != b ? b : a; }
};

// `out` is (arrays, rows, segments), and for EXTREMES two of those: the minima, then the maxima. Without a minimum
// number of blocks, ptxas spills a register to reach an occupancy of its own choosing.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    reductions(const __grid_constant__ Arrays arrays, double* out) {
    const Job<Warp> job(blockIdx.x, arrays.jobs);
    const long long row = job.index / arrays.segments, start = job.index % arrays.segments * SEGMENT;
    const long long offset = row % arrays.rows * arrays.length + start;
    const double* x = arrays.data[row / arrays.rows] + offset;
    const int length = int(min(arrays.length - start, (long long)SEGMENT));
    const bool stores = job.stores && Warp::lane() == 0;

    double below = -infinity(), above = -infinity(), unit = 1;
    if constexpr (KIND != DOT) {
#pragma unroll 8
        for (int i = Warp::lane(); i < length; i += 32) below = Highest()(below, -x[i]), above = Highest()(above, x[i]);
        below = Warp::reduce<1, 32>(below, Highest()), above = Warp::reduce<1, 32>(above, Highest());
        const double peak = Highest()(below, above);
        if (peak > 0 && peak < infinity()) unit = peak;  // so that no square overflows or underflows
    }
    if constexpr (KIND == EXTREMES) {
        if (stores) out[job.index] = -below, out[arrays.jobs + job.index] = above;
    } else {
        double sum = 0;
#pragma unroll 8
        for (int i = Warp::lane(); i < length; i += 32) {
            const double value = x[i] / unit;
            sum += value * (KIND == DOT ? arrays.data[0][offset + i] : value);
        }
        sum = Warp::sum(sum);
        if (stores) out[job.index] = KIND == DOT ? sum : sqrt(sum) * unit;
    }
}
