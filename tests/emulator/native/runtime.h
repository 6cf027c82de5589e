// What a compiled kernel and the fiber runtime know of each other.
#pragma once

struct uint3 { unsigned x, y, z; };

namespace emulator {

enum class Meeting { warp_barrier, shuffle, ballot, all, block_barrier };

extern "C" {

// Set by the runtime whenever it resumes a fiber.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

// The storage of every `extern __shared__` array.
extern unsigned char emulator_dynamic_shared[];

// Suspends the calling thread until the rest of its warp or block has reached the same meeting, and returns the
// meeting's outcome. Only a shuffle reads `source_lane`. `line` tells call sites apart.
unsigned long long emulator_meet(Meeting meeting, unsigned mask, unsigned long long value, int source_lane, int line);

// Abandons the launch, which raises in Python.
[[noreturn]] void emulator_fail(const char* reason, int line);

}  // extern "C"
}  // namespace emulator
