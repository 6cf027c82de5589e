// Runs a launch on the CPU: one block at a time, one fiber per CUDA thread.
//
// A thread runs undisturbed from one meeting (a barrier, vote or shuffle) to the next, and a warp runs as far as it
// can before another starts. That is as far from lockstep as CUDA allows, so a missing barrier shows in some order.
// The state is global: Python holds its interpreter lock throughout a launch.
#include "runtime.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "fiber.h"

namespace emulator {

constexpr int warp_size = 32, max_threads = 1024;
constexpr size_t max_shared_bytes = 256 << 10, shared_margin = 4 << 10;
constexpr unsigned char poison = 0xFF;  // NaN as a float of any width, and -1 as an integer

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char emulator_dynamic_shared[max_shared_bytes + shared_margin];
}

enum class Order { forward, reversed, shuffled };

struct Segment { void* start; size_t bytes, blank; };

struct Launch {  // mirrored in kernel.py
    void* library;
    void** arguments;
    uint3 grid, block;
    size_t dynamic_shared_bytes;
    Order order;
    const Segment* arrays;  // all device memory, in order, if the kernel is sanitized
    size_t array_count;
};

void reset_sanitizer();
extern "C" const void* fault_address;
const void* fault_address;  // the instruction that the sanitizer objected to

namespace {

enum class State { ready, waiting_for_warp, waiting_for_block, finished };

struct Thread {
    Context resume, start;
    void* stack;
    uint3 index;
    State state;
    Meeting meeting;
    int line, source_lane;
    unsigned long long offered, outcome;
};

Thread threads[max_threads];
int fibers_made;
Thread* current;
Thread *queue[warp_size + 1], **next_in_queue;  // the lanes still to run in this turn, ending with a null
Context scheduler, launcher;
void (*thread_body)(void**);
Launch launch;
std::minstd_rand generator;
char failure[256];
long block_turn, warp_turns[max_threads / warp_size];  // these count barriers

[[noreturn]] void fail_in(Thread& thread, const char* reason) {
    current = &thread;
    emulator_fail(reason, thread.line);
}

// Lanes hand over to each other directly, which takes half the switches of going through the scheduler.
Context& advance() {
    if (!*next_in_queue) return scheduler;
    current = *next_in_queue++;
    threadIdx = current->index;
    return current->resume;
}

void run_thread() {
    thread_body(launch.arguments);
    current->state = State::finished;
    jump_to(advance());
}

void arrange(int* items, int count) {
    std::iota(items, items + count, 0);
    if (launch.order == Order::reversed) std::reverse(items, items + count);
    if (launch.order == Order::shuffled) std::shuffle(items, items + count, generator);
}

// Completes the meeting that a warp waits at, if there is one. Lanes that have returned take no part, as on a GPU.
bool release_warp(Thread* warp, int lanes) {
    Thread* first = std::find_if(warp, warp + lanes, [](Thread& t) { return t.state == State::waiting_for_warp; });
    if (first == warp + lanes) return false;

    warp_turns[(warp - threads) / warp_size] += first->meeting == Meeting::warp_barrier;
    unsigned present = 0, votes = 0;
    for (int lane = 0; lane < lanes; lane++) {
        Thread& thread = warp[lane];
        if (thread.state == State::finished) continue;
        if (thread.meeting != first->meeting || (thread.meeting != Meeting::warp_barrier && thread.line != first->line))
            fail_in(thread, "the lanes of a warp wait at different barriers, votes or shuffles");
        present |= 1u << lane;
        votes |= unsigned(thread.offered != 0) << lane;
    }
    for (int lane = 0; lane < lanes; lane++) {
        Thread& thread = warp[lane];
        if (thread.state == State::finished) continue;
        thread.state = State::ready;
        if (thread.meeting == Meeting::shuffle)
            thread.outcome = present >> thread.source_lane & 1 ? warp[thread.source_lane].offered : ~0ull;
        else
            thread.outcome = thread.meeting == Meeting::all ? votes == present : votes;
    }
    return true;
}

// Completes the barrier that the block waits at. Returns false once every thread has returned.
bool release_block(int count) {
    const Thread* first = nullptr;
    bool any_vote = false;
    block_turn++;
    for (Thread* thread = threads; thread < threads + count; thread++) {
        if (thread->state == State::finished) continue;
        if (!first) first = thread;
        if (thread->line != first->line) fail_in(*thread, "the threads of a block wait at different barriers");
        any_vote |= thread->offered != 0;
        thread->state = State::ready;
    }
    for (int t = 0; t < count; t++) threads[t].outcome = any_vote;
    return first;
}

void run_warp(Thread* warp, int lanes) {
    int order[warp_size];
    arrange(order, lanes);
    do {
        Thread** end = queue;
        for (int i = 0; i < lanes; i++)
            if (warp[order[i]].state == State::ready) *end++ = &warp[order[i]];
        *end = nullptr;
        next_in_queue = queue;
        switch_to(advance(), scheduler);
    } while (release_warp(warp, lanes));
}

void run_block() {
    const int count = blockDim.x * blockDim.y * blockDim.z, warps = (count + warp_size - 1) / warp_size;
    for (; fibers_made < count; fibers_made++)
        threads[fibers_made].start = make_fiber(run_thread, fibers_made, threads[fibers_made].stack);
    for (int t = 0; t < count; t++) {
        threads[t].resume = threads[t].start;
        threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
        threads[t].state = State::ready;
    }
    do {
        int order[max_threads / warp_size];
        arrange(order, warps);
        for (int i = 0; i < warps; i++) {
            const int first = order[i] * warp_size;
            run_warp(threads + first, std::min(warp_size, count - first));
        }
    } while (release_block(count));
}

// A kernel's static shared arrays: the thread-local segment of its library, in the calling system thread.
extern "C" void* __tls_get_addr(size_t* module_and_offset);

Segment static_shared(void* library) {
    struct Search { size_t module, bytes; } search{};
    dlinfo(library, RTLD_DI_TLS_MODID, &search.module);
    if (!search.module) return {};
    dl_iterate_phdr([](dl_phdr_info* info, size_t, void* data) {
        Search& search = *static_cast<Search*>(data);
        if (info->dlpi_tls_modid != search.module) return 0;
        for (int i = 0; i < info->dlpi_phnum; i++)
            if (info->dlpi_phdr[i].p_type == PT_TLS) search.bytes = info->dlpi_phdr[i].p_memsz;
        return 1;
    }, &search);
    size_t module_and_offset[] = {search.module, 0};
    return {__tls_get_addr(module_and_offset), search.bytes};
}

[[gnu::noipa]] const char* run_grid() {
    const Segment statics = static_shared(launch.library);
    unsigned char* const margin = emulator_dynamic_shared + launch.dynamic_shared_bytes;
    memset(margin, poison, shared_margin);

    const size_t blocks = size_t(gridDim.x) * gridDim.y * gridDim.z;
    for (size_t i = 0; i < blocks; i++) {
        const size_t b = launch.order == Order::forward ? i : blocks - 1 - i;
        blockIdx = {unsigned(b % gridDim.x), unsigned(b / gridDim.x % gridDim.y), unsigned(b / gridDim.x / gridDim.y)};
        memset(emulator_dynamic_shared, poison, launch.dynamic_shared_bytes);
        if (statics.bytes) memset(statics.start, poison, statics.bytes);
        run_block();
    }
    const bool intact = std::all_of(margin, margin + shared_margin, [](unsigned char byte) { return byte == poison; });
    return intact ? nullptr : "a write went past the end of dynamic shared memory";
}

}  // namespace

extern "C" unsigned long long emulator_meet(Meeting meeting, unsigned mask, unsigned long long value, int source_lane,
                                            int line) {
    if (mask != ~0u) emulator_fail("only full masks are emulated", line);
    Thread& self = *current;
    self.state = meeting == Meeting::block_barrier ? State::waiting_for_block : State::waiting_for_warp;
    self.meeting = meeting;
    self.offered = value;
    self.source_lane = source_lane;
    self.line = line;
    switch_to(advance(), self.resume);
    return self.outcome;
}

extern "C" void emulator_fail(const char* reason, int line) {
    snprintf(failure, sizeof failure, "%s (block %u, thread %d, line %d)", reason, blockIdx.x, int(current - threads),
             line);
    jump_to(launcher);
}

extern "C" size_t emulator_static_shared_bytes(void* library) { return static_shared(library).bytes; }

// Returns null, or why the launch failed.
extern "C" const char* emulator_launch(const Launch* request) {
    launch = *request;
    gridDim = launch.grid;
    blockDim = launch.block;
    thread_body = reinterpret_cast<void (*)(void**)>(dlsym(launch.library, "emulator_thread"));
    generator.seed();
    fault_address = nullptr;
    if (launch.arrays) block_turn++, reset_sanitizer();
    if (__builtin_setjmp(launcher.registers)) return failure;
    return run_grid();
}

}  // namespace emulator
