// start + SIGN * sum over k of a[k] (b[k] + b_low[k]), in three doubles, for every item of a batch.
#include "team.cuh"
#include "operand.cuh"
#include "compensated.cuh"

struct Dot {
    Batch batch;
    Operand a, b, b_low, start;
    long long length, segment_length, segments, count;
};

// With one segment, writes each rounded total. With more, writes three doubles a segment, to be summed in turn.
extern "C" __global__ void __launch_bounds__(THREADS) dot(const __grid_constant__ Dot terms, double* out) {
    const Job<DotTeam> job(terms.count * terms.segments);
    const long long item = job.index % terms.count, segment = job.index / terms.count;
    const char *a = terms.batch.locate(terms.a, item), *b = terms.batch.locate(terms.b, item);
    const char* b_low = terms.batch.locate(terms.b_low, item);
    const long long first = segment * terms.segment_length, end = min(first + terms.segment_length, terms.length);
    ThreeDoubleSum sum;
    if (HAS_START && segment == 0 && DotTeam::lane() == 0)
        sum.hi = read<StartType>(terms.batch.locate(terms.start, item));
#pragma unroll 4
    for (long long k = first + DotTeam::lane(); k < end; k += DotTeam::SIZE) {
        const double term = SIGN * read<AType>(a + k * terms.a.row);
        if constexpr (HAS_B) sum.add_product(term, read<BType>(b + k * terms.b.row));
        else sum.add(term);
        if constexpr (HAS_B_LOW) sum.add_small(term * read<double>(b_low + k * terms.b_low.row));
    }
    sum.gather<DotTeam::SIZE>();
    if (!job.stores || DotTeam::lane() > 0) return;
    if (terms.segments == 1) {
        out[item] = sum.rounded();
    } else {
        out += segment * 3 * terms.count + item;
        out[0] = sum.hi, out[terms.count] = sum.middle, out[2 * terms.count] = sum.lo;
    }
}
