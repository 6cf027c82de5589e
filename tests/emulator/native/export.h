// Gives Python a kernel's signature, and the runtime a uniform way to call it.
// What these functions touch is host memory, which the sanitizer must not check.
#pragma once

namespace emulator {

// `kind` is 'f' for floating point, 'i' for integers and bool, and 'V' for structs and untyped memory.
struct Parameter { char kind; bool is_pointer; int bytes; };

template <typename T> constexpr Parameter parameter{__is_class(T) || __is_union(T) ? 'V' : 'i', false, sizeof(T)};
template <> constexpr Parameter parameter<void>{'V', false, 0};
template <> constexpr Parameter parameter<char>{'V', false, 1};
template <> constexpr Parameter parameter<float>{'f', false, 4};
template <> constexpr Parameter parameter<double>{'f', false, 8};
template <typename T> constexpr Parameter parameter<const T> = parameter<T>;
template <typename T> constexpr Parameter parameter<T*>{parameter<T>.kind, true, parameter<T>.bytes};

template <typename... Args>
[[gnu::no_sanitize_thread]] int describe(void (*)(Args...), Parameter* out) {
    ((*out++ = parameter<Args>), ...);
    return sizeof...(Args);
}

template <int... Index> struct Indices {};

template <typename... Args, int... Index>
[[gnu::no_sanitize_thread]] void call(void (*kernel)(Args...), void** arguments, Indices<Index...>) {
    kernel(*static_cast<Args*>(arguments[Index])...);
}

template <typename... Args>
void call(void (*kernel)(Args...), void** arguments) {
    call(kernel, arguments, Indices<__integer_pack(int(sizeof...(Args)))...>{});
}

}  // namespace emulator

// Kernels are built with -fwhole-program, which discards whatever these two functions do not reach.
#define EMULATOR_EXPORT(kernel)                                                                       \
    extern "C" [[gnu::externally_visible]] int emulator_describe(emulator::Parameter* out) {          \
        return emulator::describe(kernel, out);                                                       \
    }                                                                                                 \
    extern "C" [[gnu::externally_visible]] void emulator_thread(void** arguments) {                   \
        emulator::call(kernel, arguments);                                                            \
    }
