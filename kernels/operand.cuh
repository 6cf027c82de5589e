// Strided arrays whose leading axes broadcast to one batch shape of AXES axes.
#include "config.h"

// Strides are in bytes, and 0 where broadcast. `row` and `column` belong to the axes after the batch.
struct Operand {
    const char* base;
    long long stride[AXES], row, column;
};

struct Batch {
    long long extent[AXES];

    // Where item number `index` of the batch, in C order, starts in `operand`.
    __device__ const char* locate(const Operand& operand, long long index) const {
        const char* at = operand.base;
#pragma unroll
        for (int axis = AXES - 1; axis > 0; --axis) {
            const long long outer = index / extent[axis];
            at += (index - outer * extent[axis]) * operand.stride[axis];
            index = outer;
        }
        return at + index * operand.stride[0];
    }
};

template <class Stored>
__device__ double widen(Stored value) { return value; }

#ifdef __CUDA_ARCH__
// CuPy compiles with -ftz, under which a plain conversion would take a subnormal float for zero.
__device__ inline double widen(float value) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}
#endif

template <class Stored>
__device__ double read(const char* at) {
    return widen(__ldg((const Stored*)at));
}

// Has a team start `count` entries, `step` bytes apart, on their way to the cache. Only adjacent ones are worth it.
template <class Team, class Stored>
__device__ void prefetch(const char* from, long long step, int count) {
#ifdef __CUDA_ARCH__
    constexpr int PER_LINE = 64 / sizeof(Stored);
    for (int i = Team::lane() * PER_LINE; step == sizeof(Stored) && i < count; i += Team::SIZE * PER_LINE)
        asm volatile("prefetch.global.L2 [%0];" : : "l"(from + i * step));
#endif
}
