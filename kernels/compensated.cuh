// Sums and products that keep their rounding errors. The _rn intrinsics stop the compiler from fusing a * b + c,
// which would change the very roundings that are being measured.

struct Pair { double hi, lo; };  // stands for hi + lo

// Knuth's TwoSum: a + b exactly, whichever is larger.
__device__ inline Pair two_sum(double a, double b) {
    const double sum = __dadd_rn(a, b), kept = __dsub_rn(sum, a);
    return {sum, __dadd_rn(__dsub_rn(a, __dsub_rn(sum, kept)), __dsub_rn(b, kept))};
}

// Dekker's shorter form. Exact when `a` is a whole multiple of the last place of `b`.
__device__ inline Pair fast_two_sum(double a, double b) {
    const double sum = __dadd_rn(a, b);
    return {sum, __dsub_rn(b, __dsub_rn(sum, a))};
}

__device__ inline Pair two_product(double a, double b) {
    const double product = __dmul_rn(a, b);
    return {product, fma(a, b, -product)};
}

// A running sum in two doubles, whose error is eps^2 times the size of its terms.
struct TwoDoubleSum {
    double hi, lo;
    __device__ void start(double) { hi = lo = 0; }
    __device__ void add(double term) {
        const Pair sum = two_sum(hi, term);
        hi = sum.hi, lo += sum.lo;
    }
    __device__ void add_product(double a, double b) {
        const Pair product = two_product(a, b);
        add(product.hi);
        lo += product.lo;
    }
    __device__ void add_small_product(double a, double b) { lo = fma(a, b, lo); }

    // The total of lanes FROM apart within runs of TO, normalised.
    template <int FROM, int TO>
    __device__ Pair total(double) {
#pragma unroll
        for (int distance = FROM; distance < TO; distance *= 2) {
            const double their_hi = __shfl_xor_sync(WHOLE_WARP, hi, distance);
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
    double hi, lo;
    __device__ void start(double offset) { hi = offset, lo = 0; }
    __device__ void add(double term) {
        const Pair sum = fast_two_sum(hi, term);
        hi = sum.hi, lo += sum.lo;
    }
    __device__ void add_product(double a, double b) {
        const double sum = fma(a, b, hi);
        lo += fma(a, b, __dsub_rn(hi, sum));
        hi = sum;
    }
    __device__ void add_small_product(double a, double b) { lo = fma(a, b, lo); }

    // Lanes that share an offset hold multiples of one unit, which add without error.
    template <int FROM, int TO>
    __device__ Pair total(double offset) {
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
    double hi = 0, middle = 0, lo = 0;
    __device__ void add_small(double term) {
        const Pair sum = two_sum(middle, term);
        middle = sum.hi, lo += sum.lo;
    }
    __device__ void add(double term) {
        const Pair sum = two_sum(hi, term);
        hi = sum.hi;
        add_small(sum.lo);
    }
    __device__ void add_product(double a, double b) {
        const Pair product = two_product(a, b);
        add(product.hi);
        add_small(product.lo);
    }
    template <int LANES>
    __device__ void gather() {
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) {
            const double their_hi = __shfl_xor_sync(WHOLE_WARP, hi, distance);
            const double their_middle = __shfl_xor_sync(WHOLE_WARP, middle, distance);
            lo += __shfl_xor_sync(WHOLE_WARP, lo, distance);
            add(their_hi);
            add_small(their_middle);
        }
        if (!isfinite(hi)) middle = lo = 0;  // they are NaN, and `hi` alone is what plain addition gives
    }
    __device__ double rounded() const {
        const Pair top = two_sum(hi, middle);
        return isfinite(top.hi) ? top.hi + (top.lo + lo) : top.hi;
    }
};
