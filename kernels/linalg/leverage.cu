// The hat value w |x' root|^2, where root root' = (X'WX)^-1, of every row x of every model: one thread a row.
#include "common/operand.cuh"

struct Leverage {
    Batch batch;
    Operand X, weights, root;
    long long n, count;
};

extern "C" __global__ void __launch_bounds__(THREADS) leverage(const __grid_constant__ Leverage task, double* out) {
    const long long index = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (index >= task.count * task.n) return;
    const long long model = index / task.n, i = index % task.n;
    const char* row = task.batch.locate(task.X, model) + i * task.X.row;
    const char* root = task.batch.locate(task.root, model);
    const double w = WEIGHTED ? read<WeightType>(task.batch.locate(task.weights, model) + i * task.weights.row) : 1;
    const double root_w = sqrt(w);
    constexpr int PANEL = WIDTH < 16 || ON_HOST ? WIDTH : 16;
    double total = 0;
    for (int first = 0; first < WIDTH; first += PANEL) {
        double projected[PANEL] = {};
#pragma unroll 4
        for (int k = 0; k < WIDTH; ++k) {
            const double x = root_w * read<XType>(row + k * task.X.column);
#pragma unroll
            for (int j = 0; j < PANEL; ++j)
                if (first + j < WIDTH) projected[j] += x * read<double>(root + (k * (long long)WIDTH + first + j) * 8);
        }
#pragma unroll
        for (int j = 0; j < PANEL; ++j) {
            ANY_ORDER
            total += projected[j] * projected[j];
        }
    }
    out[index] = w == 0 ? 0 : total;
}
