// One level of TSQR's reduction tree: QR of FAN stacked R factors. Each model's `parts` become ceil(parts / FAN).
#include "least_squares/tsqr.cuh"

// The R factor of `count` stacked R factors. Their rows are interleaved, so that later tiles start with columns of
// zeros, which need no reflection.
__device__ void tsqr_triangles(Records<const Triangle> parts, Index start, Whole count, Triangle& triangle) {
    const auto field = [&](int part, int at) {
        return any(part < count) ? part < count ? field_of(parts[start + (part < count ? part : Whole(0))], at) : 0 : 0;
    };
    using Merger = TileQR<TsqrTeam, TSQR_ROWS>;
    Merger merger(triangle);
    for (int first = 0; first < FAN * Q; first += TSQR_ROWS * TsqrTeam::ROWS) {
        Real a[TSQR_ROWS][Merger::SLOTS];
#pragma unroll
        for (int t = 0; t < TSQR_ROWS; ++t) {
            const int at = first + t * TsqrTeam::ROWS + TsqrTeam::row(), part = at % FAN, i = at / FAN;
#pragma unroll
            for (int m = 0; m < Merger::SLOTS; ++m) {
                const int j = m * TsqrTeam::COLUMNS + TsqrTeam::column();
                a[t][m] = j >= i && j < Q ? field(part, row_start(Q, i) + j) : 0;
            }
        }
        merger.take(a, first / FAN, [] {});
    }
    merger.finish();
    // The scalars after the entries, such as nobs, are sums over the rows.
    for (int at = Q * (Q + 1) / 2 + TsqrTeam::lane(); at < FIELDS_OF<Triangle>; at += TsqrTeam::SIZE) {
        Real total = 0;
        for (int part = 0; part < FAN; ++part) total += field(part, at);
        ((Real*)&triangle)[at] = total;
    }
    TsqrTeam::sync();
}

extern "C" __global__ void __launch_bounds__(THREADS) merge(Records<const Triangle> from, long long models,
                                                            long long parts, Records<Triangle> triangles) {
    const long long groups = (parts + FAN - 1) / FAN;
    const Job<TsqrTeam> job(blockIdx.x, models * groups);
    const Index first = job.index % groups * FAN;
    build<TsqrTeam>(triangles[job.index], job.stores, shared, [&](Triangle& triangle) {
        tsqr_triangles(from, job.index / groups * parts + first, min(parts - first, Index(FAN)), triangle);
    });
}
