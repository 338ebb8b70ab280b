// Applies RoPE to a step's queries and keys, and writes its keys and values to their KV blocks.
#pragma once

#include "rowwise.h"

namespace stoker {
namespace {

// The two formats of the KV cache. `quantize_head` converts one token's key or value, and returns its scale.
struct KvF16 {
    using Element = uint16_t;
    static constexpr bool kScaled = false;
    static INLINE Floats load_lanes(const Element* from) { return load_f16(from); }

    static INLINE float quantize_head(const float* head, int size, Element* to) {
        for (int i = 0; i < size; i += kLanes) store_f16(to + i, clamp(load(head + i), -65504.f, 65504.f));
        return 1;
    }
};

struct KvInt8 {
    using Element = int8_t;
    static constexpr bool kScaled = true;
    static INLINE Floats load_lanes(const Element* from) { return to_floats(load_i8(from)); }

    static INLINE float quantize_head(const float* head, int size, Element* to) {
        Floats largest = splat(1e-10f);
        for (int i = 0; i < size; i += kLanes) largest = max(largest, abs(load(head + i)));
        float scale = reduce_max(largest)[0] / 127;
        for (int i = 0; i < size; i += kLanes) store_i8(to + i, round_to_ints(load(head + i) * (1 / scale)));
        return scale;
    }
};

// One head's keys, or its values, within one KV block. `block` counts from the start of the sequence.
template <class Kv> struct KvHeadView {
    typename Kv::Element* elements;
    float* scales;  // only if Kv::kScaled

    INLINE KvHeadView(const KvLayer& cache, const Span& span, int block, int head, bool values) {
        uint8_t* start = cache.window ? span.slot + cache.offset + block % cache.ring_blocks * cache.block_stride
                                      : cache.data + span.block_table[block] * cache.block_stride;
        start += (2 * head + values) * kv_head_bytes(cache.head_size, cache.bits);
        elements = reinterpret_cast<typename Kv::Element*>(start);
        scales = reinterpret_cast<float*>(elements + kKvBlockTokens * cache.head_size);
    }
};

// Rotates dimension i with dimension half + i (NeoX style), for each i below `half`. Scales all `size` dimensions.
INLINE void apply_rope(float* __restrict head, const float* __restrict rope, int half, int size, float scale) {
    for (int i = 2 * half; i < size; ++i) head[i] *= scale;
    for (int i = 0; i < half; ++i) {
        float first = head[i], second = head[half + i];
        float cosine = rope[i], sine = rope[half + i];
        head[i] = (first * cosine - second * sine) * scale;
        head[half + i] = (second * cosine + first * sine) * scale;
    }
}

// Handles one KV head of the span's token `index`, along with the query heads that share it.
template <class Kv> void store_token(const Attention& a, const Span& span, int index, int head) {
    int size = a.cache.head_size;
    int half = a.rope.width / 2;
    int gqa_ratio = a.queries.width / (a.cache.heads * size);
    int row = span.first_row + index;
    int position = span.position + index;
    int offset = position % kKvBlockTokens;  // within the KV block
    const float* rope = row_at(a.rope, row);
    for (int query = head * gqa_ratio; query < (head + 1) * gqa_ratio; ++query) {
        apply_rope(row_at(a.queries, row) + query * size, rope, half, size, a.scale);
    }
    if (!a.keys.width) return;
    float* key = row_at(a.keys, row) + head * size;
    apply_rope(key, rope, half, size, 1);

    int block = position / kKvBlockTokens;
    KvHeadView<Kv> keys(a.cache, span, block, head, /*values=*/false);
    KvHeadView<Kv> values(a.cache, span, block, head, /*values=*/true);
    typename Kv::Element rounded[kMaxHeadSize];
    float key_scale = Kv::quantize_head(key, size, rounded);
    for (int i = 0; i < size; ++i) keys.elements[i * kKvBlockTokens + offset] = rounded[i];
    float value_scale = Kv::quantize_head(row_at(a.values, row) + head * size, size, values.elements + offset * size);
    if constexpr (Kv::kScaled) {
        keys.scales[offset] = key_scale;
        values.scales[offset] = value_scale;
    }
}

// A task covers one KV head for kKvBlockTokens rows of the batch.
template <class Kv> void store_kv(ThreadPool& threads, const Attention& a) {
    int count = scalar_max(a.queries.count, a.keys.count);
    int tasks_per_head = divide_up(count, kKvBlockTokens);
    threads.run(tasks_per_head * a.cache.heads, [&](int task) {
        int first = task / a.cache.heads * kKvBlockTokens;
        int end = scalar_min(first + kKvBlockTokens, count);
        const Span* span = a.spans;
        for (int row = first; row < end; ++row) {
            while (row >= span->first_row + span->count) ++span;
            store_token<Kv>(a, *span, row - span->first_row, task % a.cache.heads);
        }
    });
}

}  // namespace
}  // namespace stoker
