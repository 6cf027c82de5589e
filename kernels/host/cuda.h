// CUDA's keywords and intrinsics for the CPU, where a block is one thread and every team has one lane.
#define __device__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(n) __attribute__((aligned(n)))
#define __shared__
#define memcpy __builtin_memcpy

// Lets the compiler reassociate, and so vectorise, the sums in a block. The order still depends on the shape alone.
#define ANY_ORDER _Pragma("clang fp reassociate(on)")

// Precedes a loop over a model's columns whose iterations are independent. Vectorises it, unless SIMD lanes hold jobs.
#if PACKED
#define IN_VECTORS
#elif defined(__AVX512F__)
#define IN_VECTORS _Pragma("clang loop vectorize(assume_safety) vectorize_predicate(enable) interleave_count(1)")
#else  // where masked stores can be slow
#define IN_VECTORS _Pragma("clang loop vectorize(assume_safety) interleave_count(1)")
#endif

// For a loop that needs every vector register, which it would have to share with its caller's values.
#define OUT_OF_LINE_ON_HOST __noinline__

struct Dim { long long x; };
constexpr Dim threadIdx{0}, blockDim{1};
struct double2 { double x, y; };
struct float2 { float x, y; };

template <class T>
__forceinline__ T __ldg(const T* at) {
    T value;
    memcpy(&value, (const char*)at, sizeof value);  // NumPy's arrays need not be aligned
    return value;
}

inline void __syncthreads() {}
inline void __syncwarp() {}
inline int __syncthreads_or(int wants) { return wants; }
inline int __any_sync(unsigned, int wants) { return wants; }
template <class T> T __shfl_sync(unsigned, T value, int, int = 32) { return value; }
template <class T> T __shfl_xor_sync(unsigned, T value, int, int = 32) { return value; }

// Clang fuses a * b + c only within one expression, so each of these rounds by itself.
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __drcp_rn(double x) { return 1 / x; }

inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline int __double2hiint(double x) { return int(__builtin_bit_cast(long long, x) >> 32); }
inline int __double2loint(double x) { return int(__builtin_bit_cast(long long, x)); }
inline double __hiloint2double(int hi, int lo) { return __longlong_as_double((long long)hi << 32 | unsigned(lo)); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

template <class T> constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }

inline double fabs(double x) { return __builtin_fabs(x); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double fmin(double a, double b) { return a < b || b != b ? a : b; }
inline double fmax(double a, double b) { return a > b || b != b ? a : b; }
inline double copysign(double size, double sign) { return __builtin_copysign(size, sign); }
inline bool isnan(double x) { return x != x; }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }

extern "C" {
double exp(double), expm1(double), log(double), log1p(double), frexp(double, int*), floor(double);
double sin(double), cos(double), tan(double), atan2(double, double), erf(double), erfc(double);
}

#ifdef _WIN32
#define EXPORTED extern "C" __declspec(dllexport)
#else
#define EXPORTED extern "C" __attribute__((visibility("default")))
#endif

// SciPy's special functions, whose addresses Python fills in. The second argument is Cython's own.
struct Special { double (*gammaln)(double, int), (*erfcx)(double, int), (*ndtri)(double, int); };
EXPORTED Special special;
Special special;
inline double lgamma(double x) { return special.gammaln(x, 0); }
inline double erfcx(double x) { return special.erfcx(x, 0); }
inline double normcdfinv(double x) { return special.ndtri(x, 0); }
