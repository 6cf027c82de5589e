// The Gram matrix of [X | y | 1] for each segment, by one lane.
#include "rows.cuh"
#include "products.h"
#include "scratch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gram(const Rows rows, Records<Triangle> grams) {
    using Lane = Team<1, 1>;
    const Job<Lane> job(blockIdx.x, rows.count * rows.segments);
    const Segment segment = Segment::of(rows, job.index / rows.segments, job.index % rows.segments, shared);
    auto&& result = output(grams[job.index]);
    Lane::clear(result.entries);
    Tile<Lane, GRAM_ROWS, Q> tile;
    Tally tally;
    for (int first = 0; first < greatest_of(segment.length); first += GRAM_ROWS) {
        tile.load(segment, first);
        tally.add(tile);
        for (int t = 0; !WEIGHTED && t < GRAM_ROWS; ++t) tile.w[t] = 1;
        add_products(result.entries, tile.x, tile.w, segment);
    }
    result.entries[row_start(Q, P) + P + 1] = 0;
    tally.store<Lane>(result, true);
}
