// The numbers of a thread that takes PACK jobs at once, one in each lane of its vectors. ../real.cuh describes them.
//
// No arithmetic crosses lanes, so a job's result is bitwise the same in any lane, beside any jobs, at any SIMD width.

typedef double Real __attribute__((ext_vector_type(PACK)));
using Flag = decltype(Real() < Real());  // a lane is all ones or all zeros
using Whole = Flag;
using Index = Flag;
typedef unsigned long long Bits __attribute__((ext_vector_type(PACK)));

template <class To, class From>
__forceinline__ To same_bits(From from) { return __builtin_bit_cast(To, from); }

typedef bool Mask __attribute__((ext_vector_type(PACK)));
__forceinline__ bool any(Flag flag) { return __builtin_reduce_or(__builtin_convertvector(flag < 0, Mask)); }
__forceinline__ bool all(Flag flag) { return __builtin_reduce_and(__builtin_convertvector(flag < 0, Mask)); }

// With AVX2, clang would merge a selection and its store into a masked store, which takes AMD's processors ten times as
// long. The empty statement keeps them apart.
template <class Vector>
__forceinline__ Vector blended(Flag when, Vector chosen, Vector otherwise) {
    Vector result = when ? chosen : otherwise;
#if defined(__AVX2__) && !defined(__AVX512F__)
    asm("" : "+x"(result));
#endif
    return result;
}

__forceinline__ Real one_if(Flag flag) { return flag ? 1.0 : 0.0; }
__forceinline__ Bits bit_if(Flag flag, int place) { return same_bits<Bits>(flag) & (1ull << place); }
__forceinline__ Real real(Whole whole) { return __builtin_convertvector(whole, Real); }
__forceinline__ Whole truncated(Real value) { return __builtin_convertvector(value, Whole); }

// The population count of the lowest 16 bits.
__forceinline__ Whole bits_set(Bits bits) {
    bits -= bits >> 1 & 0x5555;
    bits = (bits & 0x3333) + (bits >> 2 & 0x3333);
    bits = (bits + (bits >> 4)) & 0x0f0f;
    return same_bits<Whole>((bits + (bits >> 8)) & 0x1f);
}

// The vector that has `of(lane)` in each lane.
template <class Vector, class Of>
__forceinline__ Vector by_lane(Of of) {
    Vector values;
#pragma clang loop unroll(full)
    for (int lane = 0; lane < PACK; ++lane) values[lane] = of(lane);
    return values;
}

__forceinline__ Index places() { return by_lane<Index>([](int lane) { return lane; }); }
template <class Vector> __forceinline__ auto nth(Vector values, int lane) { return values[lane]; }
__forceinline__ long long least_of(Index values) { return __builtin_reduce_min(values); }
__forceinline__ long long greatest_of(Index values) { return __builtin_reduce_max(values); }
__forceinline__ Index min(Index a, Index b) { return b < a ? b : a; }
__forceinline__ Index max(Index a, Index b) { return b > a ? b : a; }

__forceinline__ Bits magnitude_bits(Real value) { return same_bits<Bits>(value) & ~0ull >> 1; }

__forceinline__ Whole take_exponent(Real& value) {
    const Whole bits = same_bits<Whole>(value);
    value = same_bits<Real>((bits & 0xfffffffffffffll) | 0x3ffll << 52);
    return (bits >> 52) - 1023;
}

template <class State, class Change>
__forceinline__ void only_for(Flag when, State& state, Change change) {
    constexpr int FIELDS = sizeof state / sizeof(Real);
    if (!any(when)) return;
    const State before = state;
    change();
#pragma clang loop unroll(full)
    for (int k = 0; k < FIELDS; ++k) ((Real*)&state)[k] = blended(when, ((Real*)&state)[k], ((const Real*)&before)[k]);
}

#include "common/pack/functions.h"
#include "common/pack/memory.h"
