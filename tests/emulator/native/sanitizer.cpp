// What compute-sanitizer's memcheck, initcheck and racecheck look for, in a kernel built with g++'s instrumentation.
// That calls a hook before each access to memory, and for each index, sum or shift that is out of range.
//
// As in CUDA's model of memory, only barriers order the accesses of two threads. Shuffles and votes do not.
// This file follows runtime.cpp in one translation unit.
#include <unordered_map>
#include <unordered_set>

namespace emulator {
namespace {

struct Access {
    int thread = -1;
    long block_turn, warp_turn;

    bool precedes(const Access& now) const {
        if (thread < 0 || thread == now.thread || block_turn < now.block_turn) return true;
        return thread / warp_size == now.thread / warp_size && warp_turn < now.warp_turn;
    }
};

// Two readers are enough: whichever thread writes next, one of them is another.
struct History { Access writer, readers[2]; };

std::unordered_map<const char*, History> shared_history;
std::unordered_set<const char*> written;  // words of device memory, in this launch
std::unordered_set<size_t> library_pages;
Segment static_arrays;
const void* instruction;

[[noreturn]] void object(const char* reason) {
    fault_address = instruction;
    emulator_fail(reason, 0);
}

bool within(const char* at, size_t bytes, const void* start, size_t length) {
    const size_t offset = size_t(at) - size_t(start);
    return offset < length && bytes <= length - offset;
}

void check_shared(const char* at, bool writes) {
    const int thread = current - threads;
    const Access now{thread, block_turn, warp_turns[thread / warp_size]};
    History& history = shared_history[at];
    if (!history.writer.precedes(now)) object("a race: another thread wrote this shared memory, with no barrier since");
    if (!writes) {
        Access& first = history.readers[0];
        (first.precedes(now) ? first : history.readers[1]) = now;
    } else if (history.readers[0].precedes(now) && history.readers[1].precedes(now)) {
        history.writer = now;
    } else {
        object("a race: another thread read this shared memory, with no barrier since");
    }
}

// Narrower values, such as -1 in a byte, are too often the poison's own bits.
void check_written(const char* at, size_t bytes, bool writes) {
    if (bytes < 4) return;
    if (writes) written.insert(at);
    else if (std::all_of(at, at + bytes, [](char byte) { return byte == char(poison); }) && !written.count(at))
        object("a read of device memory that nothing has written");
}

bool in_a_library(const char* at) {
    Dl_info found;
    const size_t page = size_t(at) >> 12;
    return library_pages.count(page) || (dladdr(at, &found) && library_pages.insert(page).second);
}

void check(const void* address, size_t bytes, bool writes, const void* caller) {
    const char* at = static_cast<const char*>(address);
    if (within(at, bytes, current->stack, stack_bytes)) return;
    instruction = caller;
    const bool dynamic = within(at, 1, emulator_dynamic_shared, sizeof emulator_dynamic_shared);
    const bool shared = within(at, bytes, emulator_dynamic_shared, launch.dynamic_shared_bytes) ||
                        within(at, bytes, static_arrays.start, static_arrays.bytes);
    const Segment* array = std::upper_bound(launch.arrays, launch.arrays + launch.array_count, at,
                                            [](const char* at, const Segment& array) { return at < array.start; });
    if (!shared && (array == launch.arrays || !within(at, bytes, array[-1].start, array[-1].bytes))) {
        if (writes) object("a write outside any array");
        if (dynamic || !in_a_library(at)) object("a read outside any array");
        return;
    }
    const size_t word = std::min<size_t>(bytes, 8);
    if (size_t(at) % word) object("a misaligned access");
    for (const char* end = at + bytes; at < end; at += word) {
        if (shared) check_shared(at, writes);
        else if (array[-1].blank) check_written(at, word, writes);
    }
}

}  // namespace

void reset_sanitizer() {
    shared_history.clear(), written.clear();
    static_arrays = static_shared(launch.library);
}

#define HOOK(name, bytes, writes, ...) \
    extern "C" void __tsan_##name(void* at, ##__VA_ARGS__) { check(at, bytes, writes, __builtin_return_address(0)); }
#define HOOKS(bytes) HOOK(read##bytes, bytes, false) HOOK(write##bytes, bytes, true)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK(read_range, bytes, false, size_t bytes) HOOK(write_range, bytes, true, size_t bytes)
extern "C" void __tsan_init() {}

#define UNDEFINED(name, reason) \
    extern "C" void __ubsan_handle_##name() { instruction = __builtin_return_address(0), object(reason); }
UNDEFINED(out_of_bounds, "an index outside its array")
UNDEFINED(shift_out_of_bounds, "a shift out of range")
UNDEFINED(add_overflow, "a sum overflows its integer")
UNDEFINED(sub_overflow, "a difference overflows its integer")
UNDEFINED(mul_overflow, "a product overflows its integer")
UNDEFINED(negate_overflow, "a negation overflows its integer")
UNDEFINED(divrem_overflow, "a quotient overflows its integer")

}  // namespace emulator
