// The KV cache, for heads of HEAD_SIZE and KV_BITS, and the arithmetic on one head. cpu/kernels/kv.h has the layouts.
#pragma once

#include "step.h"

namespace stoker {
namespace {

constexpr int kSize = HEAD_SIZE;
constexpr int kHadamardSize = kSize & -kSize;
constexpr bool kIsInt8 = KV_BITS == 8;

}  // namespace

struct KvCache {
    size_t offset, head_bytes;
    int heads, window, ring_blocks;
};

namespace {

// One KV head of one sequence.
struct KvHead {
    uint8_t* base;
    size_t stride;
    const int* block_table;
    int ring_blocks;

    INLINE KvHead(const Step& step, const KvCache& cache, const Span& span, int head)
        : base((cache.window ? span.slot : step.pool) + cache.offset + head * cache.head_bytes),
          stride(cache.window ? cache.heads * cache.head_bytes : step.block_bytes),
          block_table(span.block_table.in(&step)), ring_blocks(cache.ring_blocks) {}
    // Returns where the sequence's KV block lies in the ring or in the pool.
    INLINE int physical_block(int block) const { return ring_blocks ? block % ring_blocks : block_table[block]; }
    template <class Kv> INLINE Kv& block(int physical_block) const {
        return *reinterpret_cast<Kv*>(base + physical_block * stride);
    }
};

struct KvF16 {
    uint16_t keys[kSize][kKvBlockTokens];
    uint16_t values[kKvBlockTokens][kSize];
};

struct KvInt8 {
    uint8_t keys[kSize / 4][kKvBlockTokens][4];  // with 128 added
    float key_scales[kKvBlockTokens];
    float first_key_factors[kKvBlockTokens];
    uint16_t first_key[kSize];
    int8_t values[kKvBlockTokens / 4][kSize][4];
    float value_scales[kKvBlockTokens];
};

INLINE uint16_t to_clamped_half(float value) { return to_half(clamp(value, -65504.f, 65504.f)); }

// A head in the registers of a warp. A lane has the dimensions lane, lane + 32 and so on, and zeros beyond the last.
struct Head {
    static constexpr int kCount = divide_up(kSize, kWarpLanes);
    float values[kCount] = {};

    // Calls body(dimension, value) for this lane's dimensions.
    template <class Body> INLINE void each(Body body) {
        UNROLL for (int i = 0; i < kCount; ++i) {
            int dimension = i * kWarpLanes + lane_index();
            if (kSize % kWarpLanes == 0 || dimension < kSize) body(dimension, values[i]);
        }
    }

    INLINE void hadamard() {
        UNROLL for (int distance = 1; distance < min(kHadamardSize, kWarpLanes); distance *= 2) {
            UNROLL for (float& value : values) {
                value = swap_lanes(value, distance) + (lane_index() & distance ? -value : value);
            }
        }
        UNROLL for (int distance = 1; distance < kHadamardSize / kWarpLanes; distance *= 2) {
            UNROLL for (int i = 0; i < kCount; ++i) {
                if (i & distance) continue;
                float first = values[i], second = values[i + distance];
                values[i] = first + second;
                values[i + distance] = first - second;
            }
        }
    }

    // Rotates the head and rounds it to int8. It calls emit(dimension, code), and returns the scale.
    template <class Emit> INLINE float quantize(Emit emit) {
        hadamard();
        float largest = 0;
        UNROLL for (float value : values) largest = max_magnitude(largest, abs(value));
        float scale = quantization_scale(largest, 1e-10f), inverse = 1 / scale;
        each([&](int dimension, float value) { emit(dimension, round_to_int(value * inverse)); });
        return scale;
    }
};

}  // namespace
}  // namespace stoker
