// One level of the tree that merges triangles: each model's `parts` become ceil(parts / FAN).
#include "fold.cuh"

// Fills `triangle` from `count` others. Their rows are interleaved, so that later tiles start with columns of zeros,
// which take no work.
__device__ void fold_triangles(const Triangle* parts, int count, Triangle& triangle) {
    using Merger = Folder<FoldTeam, FOLD_ROWS>;
    Merger merger(triangle);
    for (int first = 0; first < FAN * Q; first += FOLD_ROWS * FoldTeam::ROWS) {
        double a[FOLD_ROWS][Merger::SLOTS];
#pragma unroll
        for (int t = 0; t < FOLD_ROWS; ++t) {
            const int at = first + t * FoldTeam::ROWS + FoldTeam::row(), part = at % FAN, i = at / FAN;
#pragma unroll
            for (int m = 0; m < Merger::SLOTS; ++m) {
                const int j = m * FoldTeam::COLUMNS + FoldTeam::column();
                a[t][m] = part < count && j >= i && j < Q ? parts[part].entries[row_start(Q, i) + j] : 0;
            }
        }
        merger.take(a, first / FAN);
    }
    merger.finish();
    // The fields after the entries all add up.
    constexpr int ENTRIES = sizeof triangle.entries / 8, FIELDS = sizeof triangle / 8;
    for (int field = ENTRIES + FoldTeam::lane(); field < FIELDS; field += FoldTeam::SIZE) {
        double total = 0;
        for (int part = 0; part < count; ++part) total += ((const double*)&parts[part])[field];
        ((double*)&triangle)[field] = total;
    }
    FoldTeam::sync();
}

extern "C" __global__ void __launch_bounds__(THREADS) merge(const Triangle* from, long long models, long long parts,
                                                            Triangle* triangles) {
    const long long groups = (parts + FAN - 1) / FAN;
    const Job<FoldTeam> job(models * groups);
    const long long first = job.index % groups * FAN;
    build<FoldTeam>(triangles[job.index], job.stores, [&](Triangle& triangle) {
        fold_triangles(from + job.index / groups * parts + first, int(min(parts - first, (long long)FAN)), triangle);
    });
}
