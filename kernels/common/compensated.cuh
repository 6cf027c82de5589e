// Sums and products that keep their rounding errors. The _rn intrinsics stop the compiler from fusing a * b + c,
// which would change the very roundings that are being measured.

// Stands for hi + lo. Without a constructor, braces would deal their numbers out to the lanes of a pack.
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

// Dekker's shorter form. Exact when `a` is a whole multiple of the last place of `b`.
__device__ inline Pair fast_two_sum(Real a, Real b) {
    const Real sum = __dadd_rn(a, b);
    return {sum, __dsub_rn(b, __dsub_rn(sum, a))};
}

__device__ inline Pair two_product(Real a, Real b) {
    const Real product = __dmul_rn(a, b);
    return {product, fma(a, b, -product)};
}

// A running sum in two doubles, whose error is eps^2 times the size of its terms.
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

    // The total of lanes FROM apart within runs of TO, normalised.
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

// The same in four operations a product instead of ten, given an offset of at least four times the sum of the terms'
// magnitudes. The running sum stays near the offset, so the part of a term that it took in is an exact difference.
// The error is eps^2 times the offset.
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

// A running sum in three doubles, good to one ulp while the terms cancel by less than 1e25.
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
        // They are NaN, and `hi` alone is what plain addition gives.
        set(!isfinite(hi), middle, 0), set(!isfinite(hi), lo, 0);
    }
    __device__ Real rounded() const {
        const Pair top = two_sum(hi, middle);
        return isfinite(top.hi) ? top.hi + (top.lo + lo) : top.hi;
    }
};
