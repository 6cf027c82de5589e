// What a library needs on Windows when it is linked with no C runtime, which would take a minute to build.
#ifdef _WIN32
extern "C" int DllMainCRTStartup(void*, unsigned, void*) { return 1; }

// A stack grows there only a page at a time, so a large frame first touches each of its pages.
#ifdef __x86_64__
asm(R"(.text
.globl ___chkstk_ms
___chkstk_ms:  mov %rsp, %r10
               mov %rax, %r11
1:             sub $4096, %r10
               test %r10, (%r10)
               sub $4096, %r11
               jg 1b
               ret)");
#else
asm(R"(.text
.globl __chkstk
.p2align 2
__chkstk:  mov x17, sp
           lsl x16, x15, #4
1:         sub x17, x17, #4096
           ldr xzr, [x17]
           subs x16, x16, #4096
           b.gt 1b
           ret)");
#endif
#endif
