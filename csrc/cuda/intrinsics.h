// All that the kernels know about the GPU. The tests replace this header with tests/cuda/emulator/intrinsics.h.
//
// "Block" means a thread block here. NVRTC has no standard library, and compiles every function for the device.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY(count) _Pragma(QUOTE(unroll count))
#define QUOTE(text) #text

// Starts the definition of a kernel. The host reads its Shape from the variable of the same name with "_shape".
#define KERNEL(name, shape, ...)                          \
    extern "C" __device__ const Shape name##_shape = shape; \
    extern "C" __global__ void __launch_bounds__(shape.threads, shape.min_blocks_per_sm) name(__VA_ARGS__)

namespace stoker {

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_x() { return blockIdx.x; }
INLINE int block_y() { return blockIdx.y; }
INLINE int block_z() { return blockIdx.z; }

INLINE void* shared_memory() {
    extern __shared__ __align__(128) uint8_t memory[];
    return memory;
}

INLINE void sync_block() { __syncthreads(); }
INLINE void sync_warp() { __syncwarp(); }

// Programmatic dependent launch, from compute capability 9.0 on, starts a kernel while the one before it still runs.
// Until it has waited, it may read only the step and the constants.
INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// All 32 lanes of a warp must call each of these together.
INLINE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }
INLINE uint32_t shuffle_xor(uint32_t value, int distance) { return __shfl_xor_sync(~0u, value, distance); }
INLINE uint32_t ballot(bool set) { return __ballot_sync(~0u, set); }
INLINE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }
INLINE uint32_t warp_sum(uint32_t value) { return __reduce_add_sync(~0u, value); }

// The tensor instruction: it adds the product of 16 x 32 bytes and 32 x 8 signed bytes to 16 x 8 sums.
//
// Lane 4 * g + t holds words t and t + 4 of column g in b. In a, it holds word t of the rows g and g + 8, and then
// their word t + 4. Its sums are the columns 2 * t and 2 * t + 1 of row g, and then those of row g + 8.
template <bool SignedA> INLINE void mma(int (&sums)[4], const int (&a)[4], const int (&b)[2]) {
#define MMA(type)                                                                                                  \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (SignedA) MMA("s8");
    else MMA("u8");
#undef MMA
}

// Starts to copy 4 or 16 aligned bytes from global to shared memory. Unless `valid`, it writes zeros and reads nothing.
template <int Bytes> INLINE void copy_async(void* to, const void* from, bool valid) {
#define COPY(kind)                                                                                              \
    asm volatile("{.reg .pred skip; setp.eq.s32 skip, %3, 0; cp.async." kind ".shared.global [%0], [%1], %2, skip;}" \
                 ::"r"(uint32_t(__cvta_generic_to_shared(to))), "l"(from), "n"(Bytes), "r"(int(valid)) : "memory")
    if constexpr (Bytes == 16) COPY("cg");
    else COPY("ca");
#undef COPY
}
// Closes a group of this thread's copies.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this thread's groups but the latest ones.
template <int Pending> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE int atomic_add(int* to, int amount) { return atomicAdd(to, amount); }
INLINE int dp4a(int a, int b, int sum) { return __dp4a(a, b, sum); }
INLINE int count_ones(uint32_t bits) { return __popc(bits); }
// Each of the selector's four low nibbles chooses one of the eight bytes.
INLINE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    return __byte_perm(low, high, selector);
}

INLINE float as_floats(uint32_t bits) { return __uint_as_float(bits); }
INLINE uint32_t as_words(float value) { return __float_as_uint(value); }
INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE float sqrt(float value) { return __fsqrt_rn(value); }
INLINE double sqrt(double value) { return __dsqrt_rn(value); }
INLINE int64_t round_to_int64(float value) { return __float2ll_rn(value); }
INLINE int64_t ceil_to_int64(double value) { return __double2ll_ru(value); }

INLINE float from_half(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}
INLINE uint16_t to_half(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

}  // namespace stoker
