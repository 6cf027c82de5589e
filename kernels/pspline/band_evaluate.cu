// Evaluates splines: out[i] = sum over m of values[i, m] coef[first[i] + m]. A warp takes up to SPAN points of a
// series.
#include "common/operand.cuh"

struct Splines {
    Batch batch;
    Operand first, values, coef;
    long long n, count, spans;
};

extern "C" __global__ void __launch_bounds__(THREADS) band_evaluate(const __grid_constant__ Splines splines,
                                                                    double* out) {
    const long long job = Team<1, WARP>::in_grid(blockIdx.x), series = job / splines.spans;
    const long long start = job % splines.spans * SPAN;
    if (series >= splines.count) return;
    const char *firsts = splines.batch.locate(splines.first, series),
               *coef = splines.batch.locate(splines.coef, series);
    const char* values = splines.batch.locate(splines.values, series);
    const long long end = min(start + SPAN, splines.n);
#pragma unroll 4
    for (long long i = start + threadIdx.x % WARP; i < end; i += WARP) {
        const char* own = coef + __ldg((const int*)(firsts + i * splines.first.row)) * splines.coef.row;
        double sum = 0;
#pragma unroll
        for (int m = 0; m < WIDTH; ++m)
            sum += read<double>(values + i * splines.values.row + m * splines.values.column) *
                   read<double>(own + m * splines.coef.row);
        out[series * splines.n + i] = sum;
    }
}
