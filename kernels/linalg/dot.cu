// start + SIGN * sum over k of a[k] (b[k] + b_low[k]), in triple-double, for every item of a batch.
#include "common/team.cuh"
#include "common/operand.cuh"
#include "common/compensated.cuh"

struct Dot {
    Batch batch;
    Operand a, b, b_low, start;
    long long length, segment_length, segments, count;
};

// With one segment, writes each rounded total. With more, writes three doubles a segment, to be summed in turn.
extern "C" __global__ void __launch_bounds__(THREADS) dot(const __grid_constant__ Dot terms, double* out) {
    const Job<DotTeam> job(blockIdx.x, terms.count * terms.segments);
    const Index item = job.index % terms.count, segment = job.index / terms.count;
    const Index first = segment * terms.segment_length, length = min(Index(terms.segment_length), terms.length - first);
    const auto locate = [&](const Operand& operand) { return terms.batch.locate(operand, item, first * operand.row); };
    const Address a = locate(terms.a), b = locate(terms.b), b_low = locate(terms.b_low);
    ThreeDoubleSum sum;
    if (HAS_START && any(segment == 0) && DotTeam::lane() == 0)
        sum.hi = read_if<StartType>(segment == 0, terms.batch.locate(terms.start, item));
#pragma unroll 4
    for (long long k = DotTeam::lane(), end = greatest_of(length); k < end; k += DotTeam::SIZE) {
        const Real term = SIGN * read_if<AType>(k < length, a + k * terms.a.row);
        if constexpr (HAS_B) sum.add_product(term, read_if<BType>(k < length, b + k * terms.b.row));
        else sum.add(term);
        if constexpr (HAS_B_LOW) sum.add_small(term * read_if<double>(k < length, b_low + k * terms.b_low.row));
    }
    sum.gather<DotTeam::SIZE>();
    if (!job.stores || DotTeam::lane() > 0) return;
    const Doubles totals(out, segment * 3 * terms.count + item);
    if (terms.segments == 1) return totals.put(0, sum.rounded());
    totals.put(0, sum.hi), totals.put(terms.count, sum.middle), totals.put(2 * terms.count, sum.lo);
}
