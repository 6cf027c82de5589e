// The entry point that Python calls. `kernel` takes its block index and its thread's scratch before its own arguments.

struct Launch {
    long long blocks, turn;  // the number of blocks, and how many a thread claims at a time
    long long next;          // the first block that no thread has claimed
    char arguments[];        // each a multiple of 8 bytes
};

template <class Argument>
__forceinline__ const Argument& unpack(const char*& at) {
    static_assert(sizeof(Argument) % 8 == 0, "Python packs arguments as 8-byte words");
    return *(const Argument*)((at += sizeof(Argument)) - sizeof(Argument));
}

// Braces evaluate from left to right, which a call's arguments need not.
template <class... Arguments>
struct Call {
    __forceinline__ Call(void (*body)(Dim, double*, Arguments...), long long first, long long end, double* shared,
                         const Arguments&... arguments) {
        for (long long block = first; block < end; ++block) body({block}, shared, arguments...);
    }
};

template <class... Arguments>
__forceinline__ void run_blocks(void (*body)(Dim, double*, Arguments...), long long first, long long end,
                                double* shared, const char* at) {
    Call<Arguments...>{body, first, end, shared, unpack<Arguments>(at)...};
}

// Claims and runs up to `turns` ranges of blocks. Returns false once no blocks are left.
EXPORTED bool run(Launch* launch, double* shared, long long turns) {
    shared[-1] = 0;  // see `Staged`
    for (; turns; --turns) {
        const long long first = __atomic_fetch_add(&launch->next, launch->turn, __ATOMIC_RELAXED);
        if (first >= launch->blocks) return false;
        run_blocks(kernel, first, min(first + launch->turn, launch->blocks), shared, launch->arguments);
    }
    return true;
}
