// Rotating new queries and keys, and writing keys and values to their pages.
#pragma once

#include "rowwise.h"

namespace stoker {
namespace {

struct Kv16 {
    using Element = uint16_t;
    static constexpr bool kScaled = false;
    static INLINE Floats read_lanes(const Element* from) { return load_f16(from); }

    static INLINE float round_head(const float* head, int size, Element* to) {
        for (int i = 0; i < size; i += kLanes) store_f16(to + i, clamp(load(head + i), -65504.f, 65504.f));
        return 1;
    }
};

struct Kv8 {
    using Element = int8_t;
    static constexpr bool kScaled = true;
    static INLINE Floats read_lanes(const Element* from) { return to_floats(load_i8(from)); }

    static INLINE float round_head(const float* head, int size, Element* to) {
        Floats largest = splat(1e-10f);
        for (int i = 0; i < size; i += kLanes) largest = max(largest, magnitude(load(head + i)));
        float scale = reduce_max(largest) / 127;
        for (int i = 0; i < size; i += kLanes) store_i8(to + i, round_to_ints(load(head + i) * (1 / scale)));
        return scale;
    }
};

// One head's keys, or its values, within one page.
template <class Kv> struct PageHalf {
    typename Kv::Element* elements;
    float* scales;

    INLINE PageHalf(const KvLayer& cache, const Span& span, int page, int head, bool values) {
        uint8_t* start = cache.window ? span.slot + cache.slot_offset + page % cache.ring_pages * cache.page_stride
                                      : cache.data + span.pages[page] * cache.page_stride;
        start += (2 * head + values) * kv_half_bytes(cache.head_size, cache.bits);
        elements = reinterpret_cast<typename Kv::Element*>(start);
        scales = reinterpret_cast<float*>(elements + kPageTokens * cache.head_size);
    }
};

INLINE void rotate(float* __restrict head, const float* __restrict rotation, int half, int size, float scale) {
    for (int i = 2 * half; i < size; ++i) head[i] *= scale;
    for (int i = 0; i < half; ++i) {
        float first = head[i], second = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = (first * cosine - second * sine) * scale;
        head[half + i] = (second * cosine + first * sine) * scale;
    }
}

template <class Kv> void store_token(const Attention& a, const Span& span, int index, int head) {
    int size = a.cache.head_size, half = a.rotation.width / 2, group = a.queries.width / (a.cache.heads * size);
    int row = span.first_row + index, position = span.position + index, slot = position % kPageTokens;
    const float* rotation = row_of(a.rotation, row);
    for (int query = head * group; query < (head + 1) * group; ++query) {
        rotate(row_of(a.queries, row) + query * size, rotation, half, size, a.scale);
    }
    if (!a.keys.width) return;
    float* key = row_of(a.keys, row) + head * size;
    rotate(key, rotation, half, size, 1);

    int page = position / kPageTokens;
    PageHalf<Kv> keys(a.cache, span, page, head, false), values(a.cache, span, page, head, true);
    typename Kv::Element rounded[kMaxHeadSize];
    float key_scale = Kv::round_head(key, size, rounded);
    for (int i = 0; i < size; ++i) keys.elements[i * kPageTokens + slot] = rounded[i];
    float value_scale = Kv::round_head(row_of(a.values, row) + head * size, size, values.elements + slot * size);
    if constexpr (Kv::kScaled) keys.scales[slot] = key_scale, values.scales[slot] = value_scale;
}

template <class Kv> void store_kv(Workers& workers, const Attention& a) {
    int count = greater(a.queries.count, a.keys.count), blocks = divide_up(count, kPageTokens);
    workers.run(blocks * a.cache.heads, [&](int task) {
        int first = task / a.cache.heads * kPageTokens, end = lesser(first + kPageTokens, count);
        const Span* span = a.spans;
        for (int row = first; row < end; ++row) {
            while (row >= span->first_row + span->count) ++span;
            store_token<Kv>(a, *span, row - span->first_row, task % a.cache.heads);
        }
    });
}

}  // namespace
}  // namespace stoker
