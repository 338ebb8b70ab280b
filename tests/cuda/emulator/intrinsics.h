// Replaces csrc/cuda/intrinsics.h, which documents these functions, so that the kernels compile for the CPU.
#pragma once

#include <string.h>

#include <tuple>

#include "scheduler.h"

#define INLINE inline
#define UNROLL
#define UNROLL_BY(count)

#define KERNEL(name, shape, ...)                                                                        \
    extern "C" const Shape name##_shape = shape;                                                        \
    static void name(__VA_ARGS__);                                                                      \
    extern "C" emulator::Call* name##_bind(void** arguments) { return emulator::bind(name, arguments); } \
    static void name(__VA_ARGS__)

namespace emulator {

template <class T> T next_argument(void**& arguments) {
    T value;
    memcpy(&value, *arguments++, sizeof value);
    return value;
}

// Copies the arguments, as a launch does.
template <class... Types> Call* bind(void (*kernel)(Types...), void** arguments) {
    struct Bound : Call {
        void (*kernel)(Types...);
        std::tuple<Types...> values;

        Bound(void (*kernel)(Types...), void** arguments)
            : kernel(kernel), values{next_argument<Types>(arguments)...} {}
        void run() const override { std::apply(kernel, values); }
    };
    return new Bound(kernel, arguments);
}

inline int lane() { return thread->index % 32; }

// Gives this lane's words to the warp, and returns those of all lanes.
template <class... Words> const Offers& exchange(Words... words) {
    Offers& offers = next_offers();
    int i = 0;
    ((offers[lane()][i++] = words), ...);
    warp_barrier();
    return offers;
}

template <class Combine> uint32_t reduce(uint32_t value, Combine combine) {
    const Offers& offers = exchange(value);
    uint32_t result = 0;
    for (auto& offer : offers) result = combine(result, offer[0]);
    return result;
}

}  // namespace emulator

namespace stoker {

inline int thread_index() { return emulator::thread->index; }
inline int block_x() { return emulator::block[0]; }
inline int block_y() { return emulator::block[1]; }
inline int block_z() { return emulator::block[2]; }
inline void* shared_memory() { return emulator::shared_memory; }
inline void sync_block() { emulator::block_barrier(); }
inline void sync_warp() { emulator::warp_barrier(); }
inline void start_next_kernel() {}
inline void wait_for_previous_kernel() { emulator::has_waited = true; }

inline uint32_t shuffle(uint32_t value, int lane) { return emulator::exchange(value)[lane][0]; }
inline uint32_t shuffle_xor(uint32_t value, int distance) { return shuffle(value, emulator::lane() ^ distance); }
inline uint32_t warp_sum(uint32_t value) {
    return emulator::reduce(value, [](uint32_t a, uint32_t b) { return a + b; });
}
inline uint32_t warp_max(uint32_t value) {
    return emulator::reduce(value, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
}
inline uint32_t ballot(bool set) { return warp_sum(uint32_t(set) << emulator::lane()); }

template <class ByteOfA = int8_t> int dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += ByteOfA(a >> shift) * int8_t(b >> shift);
    return sum;
}

// The fragments are those of mma.m16n8k32 in the PTX manual.
template <bool SignedA> void mma(int (&sums)[4], const int (&a)[4], const int (&b)[2]) {
    const auto& offers = emulator::exchange(a[0], a[1], a[2], a[3], b[0], b[1]);
    for (int i = 0; i < 4; ++i) {
        int row = emulator::lane() / 4 + i / 2 * 8, column = emulator::lane() % 4 * 2 + i % 2;
        for (int word = 0; word < 8; ++word) {
            uint32_t of_row = offers[row % 8 * 4 + word % 4][word / 4 * 2 + row / 8];
            uint32_t of_column = offers[column * 4 + word % 4][4 + word / 4];
            sums[i] = dp4a<std::conditional_t<SignedA, int8_t, uint8_t>>(of_row, of_column, sums[i]);
        }
    }
}

// The target holds NaN until the thread waits for the copy, so that reading it too early or too late shows.
template <int Bytes> void copy_async(void* to, const void* from, bool valid) {
    emulator::Thread& thread = *emulator::thread;
    if ((uintptr_t(to) | uintptr_t(from)) % Bytes) emulator::fail("a copy is not aligned");
    if (thread.pending_count == emulator::kMaxPendingCopies) emulator::fail("a thread has too many copies");
    emulator::PendingCopy& copy = thread.pending[thread.pending_count++] = {to, Bytes, thread.committed_groups, {}};
    if (valid) memcpy(copy.bytes, from, Bytes);
    memset(to, 0xff, Bytes);
}
inline void commit_copies() { ++emulator::thread->committed_groups; }
template <int Pending> void wait_for_copies() {
    emulator::Thread& thread = *emulator::thread;
    int kept = 0;
    for (int i = 0; i < thread.pending_count; ++i) {
        emulator::PendingCopy copy = thread.pending[i];
        if (copy.group < thread.committed_groups - Pending) memcpy(copy.to, copy.bytes, copy.size);
        else thread.pending[kept++] = copy;
    }
    thread.pending_count = kept;
}

// It reads the byte, so that ASan checks the address.
inline void prefetch(const void* address) { [[maybe_unused]] char byte = *static_cast<const volatile char*>(address); }

inline int atomic_add(int* to, int amount) { return (*to += amount) - amount; }
inline int count_ones(uint32_t bits) { return __builtin_popcount(bits); }
inline uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}

inline float as_floats(uint32_t bits) { return __builtin_bit_cast(float, bits); }
// Every NaN that a GPU computes has these bits, whereas a CPU keeps those of the operand.
inline uint32_t as_words(float value) { return value != value ? 0x7fffffff : __builtin_bit_cast(uint32_t, value); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float sqrt(float value) { return __builtin_sqrtf(value); }
inline double sqrt(double value) { return __builtin_sqrt(value); }
inline int64_t round_to_int64(float value) { return __builtin_llrintf(value); }
inline int64_t ceil_to_int64(double value) { return int64_t(__builtin_ceil(value)); }
inline float from_half(uint16_t half) { return __builtin_bit_cast(_Float16, half); }
inline uint16_t to_half(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }

}  // namespace stoker
