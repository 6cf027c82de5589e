// Elementary functions of a SIMD vector. exp, expm1, log and log1p are within 2 ulps over the whole range of doubles.

__forceinline__ Real fabs(Real x) { return __builtin_elementwise_abs(x); }
__forceinline__ Real sqrt(Real x) { return __builtin_elementwise_sqrt(x); }
__forceinline__ Real floor(Real x) { return __builtin_elementwise_floor(x); }
__forceinline__ Real rsqrt(Real x) { return 1 / sqrt(x); }
__forceinline__ Real fma(Real a, Real b, Real c) { return __builtin_elementwise_fma(a, b, c); }
__forceinline__ Real fmin(Real a, Real b) { return a < b || b != b ? a : b; }
__forceinline__ Real fmax(Real a, Real b) { return a > b || b != b ? a : b; }
__forceinline__ Real copysign(Real size, Real sign) { return __builtin_elementwise_copysign(size, sign); }
__forceinline__ Flag isnan(Real x) { return x != x; }
__forceinline__ Flag isfinite(Real x) { return fabs(x) < __builtin_inf(); }
__forceinline__ Real __dadd_rn(Real a, Real b) { return a + b; }
__forceinline__ Real __dsub_rn(Real a, Real b) { return a - b; }
__forceinline__ Real __dmul_rn(Real a, Real b) { return a * b; }
__forceinline__ Real __drcp_rn(Real x) { return 1 / x; }

// log 2 in two parts. The first has 32 bits, so its product with any exponent is exact.
constexpr double LOG_TWO_HIGH = 0x1.62e42feep-1, LOG_TWO_LOW = 0x1.a39ef35793c76p-33;
// Adding this rounds to a whole number, which then stands in the lowest bits of the sum.
constexpr double ROUNDER = 0x1.8p52;

// The sum of term(n) x^n for n < TERMS. Horner's rule runs on odd and even powers apart, to halve the dependency chain.
template <int TERMS, class Term>
__forceinline__ Real power_series(Real x, Term term) {
    static_assert(TERMS % 2 == 0);
    const Real square = x * x;
    Real even = term(TERMS - 2), odd = term(TERMS - 1);
#pragma clang loop unroll(full)
    for (int n = TERMS - 4; n >= 0; n -= 2) even = even * square + term(n), odd = odd * square + term(n + 1);
    return odd * x + even;
}

// exp(x) = 2^k (1 + r + rest), where |r| <= log(2) / 2. 2^k is `whole`, which may be out of range, and also the
// product of two factors that are not.
struct Exponential {
    Real r, rest, whole, first, second;
    __forceinline__ explicit Exponential(Real x) {
        if (any(fabs(x) >= 700)) x = x < -746 ? -746 : x > 710 ? 710 : x;
        const Real k = fma(x, Real(1.4426950408889634), Real(ROUNDER)) - ROUNDER, half = k * 0.5 + ROUNDER;
        const Real high = x - k * LOG_TWO_HIGH;
        r = high - k * LOG_TWO_LOW;
        static constexpr double FACTORIALS[] = {2,     6,      24,      120,      720,       5040,
                                                40320, 362880, 3628800, 39916800, 479001600, 6227020800};
        rest = r * r * power_series<12>(r, [](int n) { return 1 / FACTORIALS[n]; }) + (high - r - k * LOG_TWO_LOW);
        const auto two_to = [](Real rounded) { return same_bits<Real>((same_bits<Bits>(rounded) + 1023) << 52); };
        whole = two_to(k + ROUNDER), first = two_to(half), second = two_to(k - (half - ROUNDER) + ROUNDER);
    }
};

__forceinline__ Real exp(Real x) {
    const Exponential e(x);
    if (all(fabs(x) < 700)) return (1 + (e.r + e.rest)) * e.whole;
    return (1 + (e.r + e.rest)) * e.first * e.second;
}

// 2^k (1 - 2^-k + r + rest), in which the first difference is exact wherever it matters.
__forceinline__ Real expm1(Real x) {
    const Exponential e(x < -40 ? -40 : x);
    const Real lead = 1 - 1 / (e.first * e.second), sum = lead + e.r;
    return x == 0 ? x : (sum + (lead - sum + e.r + e.rest)) * e.first * e.second;
}

__forceinline__ Real frexp(Real x, Whole* exponent) {
    const Flag subnormal = fabs(x) < 0x1p-1022, plain = x == 0 || !isfinite(x);
    Real fraction = fabs(subnormal ? x * 0x1p54 : x);
    const Whole power = take_exponent(fraction) + 1 - (subnormal & 54);
    *exponent = power & ~plain;
    return plain ? x : copysign(fraction / 2, x);
}

inline __noinline__ Real log_of_any(Real x, Real small);

// log(x) + small. With x = 2^k (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - 2 s^2 / 3 - ...).
template <bool ALL_NORMAL = true>
__forceinline__ Real log_plus(Real x, Real small) {
    if (ALL_NORMAL && !all(x >= 0x1p-1022 && x < __builtin_inf())) return log_of_any(x, small);
    const Flag subnormal = !ALL_NORMAL && x < 0x1p-1022;
    constexpr unsigned long long ROOT_HALF = 0x3fe6a09e667f3bcd, BIAS = 1023ull << 52;
    const Bits bits = same_bits<Bits>(subnormal ? x * 0x1p54 : x) + (BIAS - ROOT_HALF);
    const Real k = same_bits<Real>(bits >> 52 | same_bits<Bits>(Real(ROUNDER))) -
                   (subnormal ? ROUNDER + 1023 + 54 : ROUNDER + 1023);
    const Real f = same_bits<Real>((bits & 0xfffffffffffff) + ROOT_HALF) - 1, s = f / (2 + f), z = s * s;
    const Real rest = s * (f - z * power_series<10>(z, [](int n) { return 2.0 / (2 * n + 3); }));
    return k * LOG_TWO_HIGH + (f - (rest - (k * LOG_TWO_LOW + small)));
}

inline Real log_of_any(Real x, Real small) {
    return x > 0 && x < __builtin_inf() ? log_plus<false>(x, small) : x == 0 ? -__builtin_inf() : x > 0 ? x : __builtin_nan("");
}

__forceinline__ Real log(Real x) { return log_plus(x, 0); }

__forceinline__ Real log1p(Real x) {
    const Real sum = 1 + x;
    return sum == 1 ? x : log_plus(sum, (x - (sum - 1)) / sum);
}

// Less common functions are called lane by lane. Lanes equal to lane 0, as degrees of freedom often are, reuse its
// call.
inline __noinline__ Real each_lane(Real x, double (*function)(double)) {
    Real values = function(x[0]);
    for (int lane = 1; lane < PACK; ++lane)
        if (same_bits<Bits>(x)[lane] != same_bits<Bits>(x)[0]) values[lane] = function(x[lane]);
    return values;
}

// sin(x + quarters pi / 2), where x = k pi / 2 + r. Three parts of pi / 2, two of 33 bits, serve while k is under 2^20.
inline __noinline__ Real shifted_sine(Real x, int quarters) {
    const Real rounded = x * 0.6366197723675814 + ROUNDER, k = rounded - ROUNDER;
    const Real r = ((x - k * 0x1.921fb544p0) - k * 0x1.0b4611a6p-34) - k * 0x1.3198a2e037073p-69, z = r * r;
    static constexpr double EVEN[] = {2, -24, 720, -40320, 3628800, -479001600, 87178291200, -20922789888000};
    const Real cosine = 1 - z * power_series<8>(z, [](int n) { return 1 / EVEN[n]; });
    const Real sine = r - r * z * power_series<8>(z, [](int n) { return 1 / (EVEN[n] * (2 * n + 3)); });
    const Whole turn = same_bits<Whole>(rounded) + quarters;
    const Real size = (turn & 1) != 0 ? cosine : sine, near = (turn & 2) != 0 ? -size : size;
    if (!any(fabs(x) > 1e6)) return near;
    return fabs(x) > 1e6 ? each_lane(x, quarters ? (double (*)(double))cos : (double (*)(double))sin) : near;
}

inline Real sin(Real x) { return shifted_sine(x, 0); }
inline Real cos(Real x) { return shifted_sine(x, 1); }
inline Real erf(Real x) { return each_lane(x, erf); }
inline Real erfc(Real x) { return each_lane(x, erfc); }
inline Real erfcx(Real x) { return each_lane(x, erfcx); }
inline Real normcdfinv(Real x) { return each_lane(x, normcdfinv); }
inline Real tan(Real x) { return each_lane(x, tan); }
inline Real atan2(Real y, Real x) { return by_lane<Real>([&](int lane) { return atan2(y[lane], x[lane]); }); }
inline Real lgamma(Real x) { return each_lane(x, lgamma); }
