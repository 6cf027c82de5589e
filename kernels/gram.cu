// The Gram matrix of [X | y | 1] for each segment, on the float64 tensor cores where there are any.
#include "rows.cuh"
#include "packed.cuh"

// The lanes of a warp as an 8 x 4 x 8 product wants them: both factors are then the values that a lane has loaded.
using GramTeam = Team<4, 8, true>;

// With one entry of the 4 x 8 blocks A and B in each lane, adds A'B. The lane holds entries (column, 2 row) and
// (column, 2 row + 1) of the sum.
__device__ inline void add_block_product(double (&sum)[2], double a, double b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sum[0]), "+d"(sum[1])
        : "d"(a), "d"(b));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const double left = __shfl_sync(WHOLE_WARP, a, i, 4);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            sum[half] += left * __shfl_sync(WHOLE_WARP, b, (2 * GramTeam::row() + half) * 4 + i);
    }
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) gram(const __grid_constant__ Rows rows, Triangle* grams) {
    const Job<GramTeam> job(rows.count * rows.segments);
    if (!job.stores) return;
    const Segment segment(rows, job.index / rows.segments, job.index % rows.segments);
    constexpr int RUN = P % 16 == 0 ? 2 : 1;
    using GramTile = Tile<GramTeam, GRAM_ROWS, P, RUN>;
    constexpr int SLOTS = GramTile::SLOTS;
    GramTile tile;
    Tally tally;
    double xx[SLOTS][SLOTS][2] = {}, xy[SLOTS] = {}, x1[SLOTS] = {}, yy = 0, total_weight = 0;
    for (int first = 0; first < segment.length; first += tile.HEIGHT) {
        tile.load(segment, first);
        tally.add(tile);
#pragma unroll
        for (int t = 0; t < GRAM_ROWS; ++t) {
            const double w = WEIGHTED ? tile.w[t] : 1;
            yy += w * tile.y[t] * tile.y[t];
            total_weight += tile.weight(t);
#pragma unroll
            for (int m = 0; m < SLOTS; ++m) {
                const double weighed = w * tile.x[t][m];
                xy[m] += weighed * tile.y[t];
                x1[m] += weighed;
#pragma unroll
                for (int k = 0; k < SLOTS; ++k)
                    if (k >= m) add_block_product(xx[m][k], weighed, tile.x[t][k]);
            }
        }
    }

    Triangle& result = grams[job.index];
    tally.store<GramTeam>(result, true);
    double* G = result.entries;
    yy = GramTeam::sum_rows(yy), total_weight = GramTeam::sum_rows(total_weight);
    if (GramTeam::lane() == 0) {
        G[row_start(Q, P) + P] = yy, G[row_start(Q, P) + P + 1] = 0;
        G[row_start(Q, P + 1) + P + 1] = total_weight;
    }
#pragma unroll
    for (int m = 0; m < SLOTS; ++m) {
        const int i = tile.column(m);
        const double with_y = GramTeam::sum_rows(xy[m]), with_one = GramTeam::sum_rows(x1[m]);
        if (i < P && GramTeam::row() < 2) G[row_start(Q, i) + P + GramTeam::row()] = GramTeam::row() ? with_one : with_y;
#pragma unroll
        for (int k = 0; k < SLOTS; ++k) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int j = tile.first_column(k) + (2 * GramTeam::row() + half) * RUN;
                if (k < m || i >= P || j >= P || (k == m && j < i)) continue;
                G[row_start(Q, min(i, j)) + max(i, j)] = xx[m][k][half];
            }
        }
    }
}
