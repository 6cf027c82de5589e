// The weighted Gram matrix of [X | y | 1] for each segment of rows, in one double, by a warp's tensor cores.
#include "least_squares/rows.cuh"
#include "common/packed.cuh"
#include "common/tensor.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gram(const __grid_constant__ Rows rows, Triangle* grams) {
    const Job<BlockTeam> job(blockIdx.x, rows.count * rows.segments);
    if (!job.stores) return;
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments);
    constexpr int RUN = P % 16 == 0 ? 2 : 1;
    using GramTile = Tile<BlockTeam, GRAM_ROWS, P, RUN>;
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
    tally.store<BlockTeam>(result, true);
    double* G = result.entries;
    yy = BlockTeam::sum_rows(yy), total_weight = BlockTeam::sum_rows(total_weight);
    if (BlockTeam::lane() == 0) {
        G[row_start(Q, P) + P] = yy, G[row_start(Q, P) + P + 1] = 0;
        G[row_start(Q, P + 1) + P + 1] = total_weight;
    }
#pragma unroll
    for (int m = 0; m < SLOTS; ++m) {
        const int i = tile.column(m);
        const double with_y = BlockTeam::sum_rows(xy[m]), with_one = BlockTeam::sum_rows(x1[m]);
        if (i < P && BlockTeam::row() < 2)
            G[row_start(Q, i) + P + BlockTeam::row()] = BlockTeam::row() ? with_one : with_y;
#pragma unroll
        for (int k = 0; k < SLOTS; ++k) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int j = tile.first_column(k) + (2 * BlockTeam::row() + half) * RUN;
                if (k < m || i >= P || j >= P || (k == m && j < i)) continue;
                G[row_start(Q, min(i, j)) + max(i, j)] = xx[m][k][half];
            }
        }
    }
}
