// Fibers: stacks that hand the processor to one another. ucontext only creates them, because swapcontext makes a
// system call on every switch. GCC's own setjmp and longjmp take a few instructions.
#pragma once
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdlib>

namespace emulator {

constexpr size_t stack_bytes = 512 << 10;

struct Context { void* registers[5]; };

// GCC forbids __builtin_longjmp in the function that called __builtin_setjmp, so these must not be inlined.
[[noreturn, gnu::noipa]] inline void jump_to(Context& target) { __builtin_longjmp(target.registers, 1); }

[[gnu::noipa]] inline void switch_to(Context& target, Context& saved) {
    if (!__builtin_setjmp(saved.registers)) jump_to(target);
}

// Returns a context that runs `body` from the top of a new stack each time it is jumped to. `body` must not return.
// `colour` offsets the stack, so that the tops of many stacks do not compete for the same cache sets.
inline Context make_fiber(void (*body)(), int colour, void*& stack) {
    stack = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) abort();
    mprotect(stack, getpagesize(), PROT_NONE);

    static Context creator, start;
    static void (*pending_body)();
    pending_body = body;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = stack_bytes - colour % 64 * 448;
    makecontext(&context, [] {
        void (*volatile own_body)() = pending_body;
        if (!__builtin_setjmp(start.registers)) jump_to(creator);
        own_body();
    }, 0);
    if (!__builtin_setjmp(creator.registers)) setcontext(&context);
    return start;
}

}  // namespace emulator
