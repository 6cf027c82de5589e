// CUDA's keywords and built-in functions, for g++. No system header is included: parsing <math.h> alone would take
// longer than compiling a kernel, and NVRTC has no system headers either.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// A block's fibers all run on one system thread, so they share thread-local storage. That gathers the static shared
// arrays into one segment, which the runtime can measure and fill with NaN.
#define __shared__ thread_local

using size_t = __SIZE_TYPE__;
using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;
constexpr int warpSize = 32;

struct alignas(16) double2 { double x, y; };
struct alignas(8) float2 { float x, y; };

namespace emulator {

template <typename T>
T shuffle(unsigned mask, T value, int source_lane, int line) {
    static_assert(!__is_class(T) && sizeof(T) <= 8, "CUDA shuffles only scalars");
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emulator_meet(Meeting::shuffle, mask, bits, source_lane, line);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

inline int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize; }

// Hides a value from the optimiser, which then cannot fuse the operation that made it with the one that uses it.
inline double opaque(double x) {
    asm("" : "+g"(x));
    return x;
}

// A misaligned vector load faults on a GPU but not on a CPU, so the promise is checked.
inline void* check_aligned(const void* pointer, size_t alignment, int line = __builtin_LINE()) {
    if (size_t(pointer) % alignment) emulator_fail("a pointer lacks its assumed alignment", line);
    return const_cast<void*>(pointer);
}

}  // namespace emulator

#define __builtin_assume_aligned emulator::check_aligned

template <typename T>
T __ldg(const T* pointer, int line = __builtin_LINE()) {
    return *static_cast<const T*>(emulator::check_aligned(pointer, alignof(T), line));
}

// Barriers, votes and shuffles.

inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
    return emulator_meet(emulator::Meeting::block_barrier, ~0u, predicate != 0, 0, line);
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_or(0, line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
    emulator_meet(emulator::Meeting::warp_barrier, mask, 0, 0, line);
}
inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return emulator_meet(emulator::Meeting::ballot, mask, predicate != 0, 0, line);
}
inline int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return __ballot_sync(mask, predicate, line) != 0;
}
inline int __all_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return emulator_meet(emulator::Meeting::all, mask, predicate != 0, 0, line);
}
template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize, int line = __builtin_LINE()) {
    return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)), line);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, int line = __builtin_LINE()) {
    const int lane = emulator::lane(), partner = lane ^ (flip % warpSize);
    return emulator::shuffle(mask, value, partner <= (lane | (width - 1)) ? partner : lane, line);
}

// Fibers take turns, so nothing comes between the read and the write.
inline double atomicAdd(double* address, double value) {
    const double old = *address;
    *address = old + value;
    return old;
}

// Arithmetic that is never fused.

inline double __dadd_rn(double a, double b) { return emulator::opaque(a) + emulator::opaque(b); }
inline double __dsub_rn(double a, double b) { return emulator::opaque(a) - emulator::opaque(b); }
inline double __dmul_rn(double a, double b) { return emulator::opaque(a * b); }
inline double __drcp_rn(double x) { return 1 / x; }

// Bits.

#define memcpy __builtin_memcpy

inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
inline int __double2loint(double x) { return int(__double_as_longlong(x)); }
inline double __hiloint2double(int hi, int lo) {
    return __longlong_as_double(static_cast<unsigned long long>(hi) << 32 | unsigned(lo));
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }

// Mathematics. The C library defines most of these, and special_functions.cpp the last two.

extern "C" {
double sqrt(double), cbrt(double), hypot(double, double), pow(double, double), fma(double, double, double);
double exp(double), exp2(double), expm1(double), log(double), log2(double), log10(double), log1p(double);
double sin(double), cos(double), tan(double), asin(double), acos(double), atan(double), atan2(double, double);
double sinh(double), cosh(double), tanh(double), asinh(double), acosh(double), atanh(double);
double erf(double), erfc(double), lgamma(double), tgamma(double);
double fabs(double), fmin(double, double), fmax(double, double), fmod(double, double), copysign(double, double);
double floor(double), ceil(double), trunc(double), rint(double), round(double), nextafter(double, double);
double ldexp(double, int), scalbn(double, int), frexp(double, int*), logb(double), nan(const char*);
int ilogb(double);
double erfcx(double), normcdfinv(double);
}

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }

inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline double abs(double x) { return fabs(x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline long long min(long long a, long long b) { return a < b ? a : b; }
inline long long max(long long a, long long b) { return a > b ? a : b; }
