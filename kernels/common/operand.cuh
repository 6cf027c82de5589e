// Strided arrays whose leading axes broadcast to one batch shape of AXES axes.
#include "config.h"

// Strides are in bytes, and 0 where broadcast. `row` and `column` belong to the axes after the batch.
struct Operand {
    const char* base;
    long long stride[AXES], row, column;
};

struct Batch {
    long long extent[AXES];

    // The address in `operand` of batch item `index`, counted in C order, plus `bytes`.
    __device__ Address locate(const Operand& operand, Index index, Index bytes = 0) const {
#pragma unroll
        for (int axis = AXES - 1; axis > 0; --axis) {
            // Vector units have no integer division. The truncated quotient of doubles is exact for indices under 2^52.
            const Index outer = PACK > 1 ? truncated(real(index) / double(extent[axis])) : index / extent[axis];
            bytes += (index - outer * extent[axis]) * operand.stride[axis];
            index = outer;
        }
        return address(operand.base, index * operand.stride[0] + bytes);
    }
};

// The team prefetches `count` entries, `step` bytes apart, into L2. Does nothing unless they are contiguous.
template <class Team, class Stored>
__device__ void prefetch(Address from, long long step, Whole count) {
#ifdef __CUDA_ARCH__
    constexpr int PER_LINE = 64 / sizeof(Stored);
    for (int i = Team::lane() * PER_LINE; step == sizeof(Stored) && i < count; i += Team::SIZE * PER_LINE)
        asm volatile("prefetch.global.L2 [%0];" : : "l"(from + i * step));
#endif
}

// Turn `t` of prefetching what the CPU's next pack of jobs will read where this one reads `from`. A burst of prefetches
// stalls, so a loop makes one for each row.
__device__ __forceinline__ void prefetch_next_pack(const Address& from, long long step, unsigned t) {
#if PACKED
    __builtin_prefetch(from.of(0) + (PACK + t % PACK) * from.apart + (t - t % PACK) * step, 0, 2);
#endif
}
