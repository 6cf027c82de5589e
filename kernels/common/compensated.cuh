// Error-free transformations and compensated sums. The _rn intrinsics stop the compiler from contracting a * b + c to
// an FMA, which would change the rounding errors that are being recovered.

// A double-double number, hi + lo. Without a constructor, {a, b} would initialise two SIMD lanes of `hi` on the CPU.
struct Pair {
    Real hi, lo;
    Pair() = default;
    __device__ Pair(Real hi, Real lo) : hi(hi), lo(lo) {}
};

// Knuth's TwoSum: a + b exactly, whichever is larger.
__device__ inline Pair two_sum(Real a, Real b) {
    const Real sum = __dadd_rn(a, b), kept = __dsub_rn(sum, a);
    return {sum, __dadd_rn(__dsub_rn(a, __dsub_rn(sum, kept)), __dsub_rn(b, kept))};
}

// Dekker's FastTwoSum. Exact when `a` is an integer multiple of ulp(b), as when |a| >= |b|.
__device__ inline Pair fast_two_sum(Real a, Real b) {
    const Real sum = __dadd_rn(a, b);
    return {sum, __dsub_rn(b, __dsub_rn(sum, a))};
}

__device__ inline Pair two_product(Real a, Real b) {
    const Real product = __dmul_rn(a, b);
    return {product, fma(a, b, -product)};
}

// A compensated sum in double-double (Ogita, Rump and Oishi's Sum2 and Dot2). Its error is O(eps^2) sum|terms|.
struct TwoDoubleSum {
    Real hi, lo;
    TwoDoubleSum() = default;
    __device__ TwoDoubleSum(Real hi, Real lo) : hi(hi), lo(lo) {}
    __device__ void start(Real) { hi = lo = 0; }
    __device__ void add(Real term) {
        const Pair sum = two_sum(hi, term);
        hi = sum.hi, lo += sum.lo;
    }
    __device__ void add_product(Real a, Real b) {
        const Pair product = two_product(a, b);
        add(product.hi);
        lo += product.lo;
    }
    __device__ void add_small_product(Real a, Real b) { lo = fma(a, b, lo); }

    // Sums over the lanes that are multiples of FROM apart, within aligned groups of TO, and normalises the result.
    template <int FROM, int TO>
    __device__ Pair total(Real) {
#pragma unroll
        for (int distance = FROM; distance < TO; distance *= 2) {
            const Real their_hi = __shfl_xor_sync(WHOLE_WARP, hi, distance);
            lo += __shfl_xor_sync(WHOLE_WARP, lo, distance);
            add(their_hi);
        }
        return two_sum(hi, lo);
    }
};

// A compensated sum in four operations per product instead of ten. It starts from an offset of at least 4 sum|terms|,
// so the running sum dominates every term and the difference of successive sums is exact, as in FastTwoSum. Its error
// is O(eps^2) offset.
struct OffsetSum {
    Real hi, lo;
    __device__ void start(Real offset) { hi = offset, lo = 0; }
    __device__ void add(Real term) {
        const Pair sum = fast_two_sum(hi, term);
        hi = sum.hi, lo += sum.lo;
    }
    __device__ void add_product(Real a, Real b) {
        const Real sum = fma(a, b, hi);
        lo += fma(a, b, __dsub_rn(hi, sum));
        hi = sum;
    }
    __device__ void add_small_product(Real a, Real b) { lo = fma(a, b, lo); }

    // Lanes that share an offset hold multiples of one unit, which add without error.
    template <int FROM, int TO>
    __device__ Pair total(Real offset) {
        hi = __dsub_rn(hi, offset);
#pragma unroll
        for (int distance = FROM; distance < TO; distance *= 2) {
            hi += __shfl_xor_sync(WHOLE_WARP, hi, distance);
            lo += __shfl_xor_sync(WHOLE_WARP, lo, distance);
        }
        return fast_two_sum(hi, lo);
    }
};

// A compensated sum in triple-double. It is within one ulp while sum|terms| / |sum| is below 1e25.
struct ThreeDoubleSum {
    Real hi = 0, middle = 0, lo = 0;
    __device__ void add_small(Real term) {
        const Pair sum = two_sum(middle, term);
        middle = sum.hi, lo += sum.lo;
    }
    __device__ void add(Real term) {
        const Pair sum = two_sum(hi, term);
        hi = sum.hi;
        add_small(sum.lo);
    }
    __device__ void add_product(Real a, Real b) {
        const Pair product = two_product(a, b);
        add(product.hi);
        add_small(product.lo);
    }
    template <int LANES>
    __device__ void gather() {
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) {
            const Real their_hi = __shfl_xor_sync(WHOLE_WARP, hi, distance);
            const Real their_middle = __shfl_xor_sync(WHOLE_WARP, middle, distance);
            lo += __shfl_xor_sync(WHOLE_WARP, lo, distance);
            add(their_hi);
            add_small(their_middle);
        }
        // If `hi` is not finite, the error terms are NaN. Clear them, so that the result is that of plain addition.
        set(!isfinite(hi), middle, 0), set(!isfinite(hi), lo, 0);
    }
    __device__ Real rounded() const {
        const Pair top = two_sum(hi, middle);
        return isfinite(top.hi) ? top.hi + (top.lo + lo) : top.hi;
    }
};
