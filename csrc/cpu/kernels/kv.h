// The formats of the KV cache, and the kernel that stores a step's keys and values.
#pragma once

#include "rows.h"

namespace stoker {
namespace {

// Returns one head's part of a KV block. `block` counts from the start of the sequence.
INLINE uint8_t* head_in_block(const Step& step, const KvCache& cache, const Span& span, int block, int head) {
    uint8_t* start = cache.window ? span.slot + block % cache.ring_blocks * (cache.heads * cache.head_bytes)
                                  : step.pool + span.block_table[block] * step.block_bytes;
    return start + cache.offset + head * cache.head_bytes;
}

INLINE void store_clamped_f16(uint16_t* to, const float* from, int size) {
    for (int i = 0; i < size; i += kLanes) store_f16(to + i, clamp(load(from + i), -65504.f, 65504.f));
}

// One head's part of a 16-bit KV block.
struct KvF16 {
    uint16_t* keys;    // [dimension][token]
    uint16_t* values;  // [token][dimension]

    INLINE KvF16(uint8_t* start, int size)
        : keys(reinterpret_cast<uint16_t*>(start)), values(keys + kKvBlockTokens * size) {}

    void store(int token, const float* key, const float* value, int size) const {
        uint16_t rounded[kMaxHeadSize];
        store_clamped_f16(rounded, key, size);
        for (int i = 0; i < size; ++i) keys[i * kKvBlockTokens + token] = rounded[i];
        store_clamped_f16(values + token * size, value, size);
    }
};

// One head's part of a block whose keys are also its values, as in latent attention. It stores only KvF16's values.
struct KvLatent {
    uint16_t* values;  // [token][dimension]

    INLINE KvLatent(uint8_t* start, int) : values(reinterpret_cast<uint16_t*>(start)) {}

    void store(int token, const float*, const float* value, int size) const {
        store_clamped_f16(values + token * size, value, size);
    }

    // Writes KvF16's keys. Two tokens and two dimensions are transposed at a time, within 32-bit words.
    __attribute__((noinline)) void transpose_to(uint16_t* keys, int size) const {
        for (int token = 0; token < kKvBlockTokens; token += 2 * kLanes) {
            for (int first = 0; first < size; first += 2 * kLanes) {
                UNROLL for (int odd = 0; odd < 2; ++odd) {
                    Floats square[kLanes];
                    UNROLL for (int i = 0; i < kLanes; ++i) {
                        const uint16_t* row = values + (token + 2 * i) * size + first;
                        Words a = read<Words>(row), b = read<Words>(row + size);
                        square[i] = as_floats(odd ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16);
                    }
                    transpose(square);
                    UNROLL for (int i = 0; i < kLanes; ++i) {
                        write(keys + (first + 2 * i + odd) * kKvBlockTokens + token, square[i]);
                    }
                }
            }
        }
    }
};

// A head is rotated in groups of this many dimensions, the largest power of two that divides its size.
INLINE int hadamard_size(int head_size) { return head_size & -head_size; }

template <int Distance = 1> INLINE Floats hadamard_of_lanes(Floats x) {
    Words signs = Words((lane_numbers() & Distance) != 0) << 31;
    x = swap_lanes<Distance>(x) + Floats(Words(x) ^ signs);
    if constexpr (2 * Distance < kLanes) x = hadamard_of_lanes<2 * Distance>(x);
    return x;
}

// Spreads a head's outliers over its dimensions. Doing so twice multiplies the head by hadamard_size(size).
INLINE void hadamard(float* to, const float* from, int size) {
    for (int i = 0; i < size; i += kLanes) write(to + i, hadamard_of_lanes(load(from + i)));
    for (int distance = kLanes; distance < hadamard_size(size); distance *= 2) {
        for (int pair = 0; pair < size; pair += 2 * distance) {
            for (int i = pair; i < pair + distance; i += kLanes) {
                Floats first = load(to + i), second = load(to + i + distance);
                write(to + i, first + second);
                write(to + i + distance, first - second);
            }
        }
    }
}

// Rotates a head and rounds it to int8. It calls emit(i, the vector of codes at i), and returns the scale.
template <class Emit> INLINE float quantize_head(const float* head, int size, Emit emit) {
    alignas(64) float rotated[kMaxHeadSize];
    hadamard(rotated, head, size);
    Floats largest = splat(1e-10f);
    for (int i = 0; i < size; i += kLanes) largest = max_magnitude(largest, abs(load(rotated + i)));
    float scale = reduce_max_magnitude(largest) * (1.f / 127);
    float inverse = 1 / scale;
    for (int i = 0; i < size; i += kLanes) emit(i, round_to_ints(load(rotated + i) * inverse));
    return scale;
}

// One head's part of an 8-bit KV block. The four bytes that a dot product sums lie together.
//
// Some models' keys have a nearly constant part that is hundreds of times larger than the rest. So each key is stored
// as its difference from the closest multiple of the block's first key, which is kept in fp16.
struct KvInt8 {
    uint8_t* keys;  // [dimension / 4][token][dimension % 4], with 128 added
    float* key_scales;
    float* first_key_factors;  // the multiple of the first key that was subtracted from each key
    uint16_t* first_key;
    uint8_t* values;  // [token / 4][dimension][token % 4]
    float* value_scales;

    KvInt8() = default;
    INLINE KvInt8(uint8_t* start, int size)
        : keys(start), key_scales(reinterpret_cast<float*>(keys + kKvBlockTokens * size)),
          first_key_factors(key_scales + kKvBlockTokens),
          first_key(reinterpret_cast<uint16_t*>(first_key_factors + kKvBlockTokens)),
          values(reinterpret_cast<uint8_t*>(first_key + size)),
          value_scales(reinterpret_cast<float*>(values + kKvBlockTokens * size)) {}

    void store(int token, const float* key, const float* value, int size) const {
        if (token == 0) store_clamped_f16(first_key, key, size);
        auto first = [&](int i) INLINE_LAMBDA { return load_f16(first_key + i); };
        float product = sum_terms(0, size, [&](Floats sums, int i) { return fma(load(key + i), first(i), sums); });
        float squares = sum_terms(0, size, [&](Floats sums, int i) { return fma(first(i), first(i), sums); });
        float factor = first_key_factors[token] = product / scalar_max(squares, 1e-10f);
        alignas(64) float difference[kMaxHeadSize];
        alignas(64) int8_t codes[kMaxHeadSize];
        for (int i = 0; i < size; i += kLanes) write(difference + i, load(key + i) - first(i) * factor);
        key_scales[token] = quantize_head(difference, size, [&](int i, Ints rounded) { store_i8(codes + i, rounded); });
        for (int i = 0; i < size; i += 4) {
            write(keys + i * kKvBlockTokens + token * 4, read<uint32_t>(codes + i) ^ 0x80808080);
        }
        uint8_t* words = values + token / 4 * 4 * size;
        int shift = token % 4 * 8;
        value_scales[token] = quantize_head(value, size, [&](int i, Ints rounded) {
            write(words + 4 * i, (read<Words>(words + 4 * i) & ~(0xffu << shift)) | (Words(rounded) & 0xff) << shift);
        });
    }
};

// The first token of a KV block or of a span stores all that follow it there. So one thread writes all of a head's part
// of a block, in order.
template <class Kv> void store_kv(const Step& step, const StoreKv& op) {
    int size = op.cache.head_size;
    // In decoding, a store mostly waits for memory. Each dimension takes as long as a norm does for this many floats.
    constexpr int kFloatsPerDimension = 32;
    for_rows(step, op.cache.heads * op.keys.count, kFloatsPerDimension * size, [&](int index) {
        int head = index / op.keys.count, row = index % op.keys.count;
        const Span& span = span_of(step, row);
        int position = span.position + row - span.first_row;
        int token = position % kKvBlockTokens;
        if (token != 0 && row != span.first_row) return;
        Kv block(head_in_block(step, op.cache, span, position / kKvBlockTokens, head), size);
        for (; token < kKvBlockTokens && row < span.first_row + span.count; ++row, ++token) {
            block.store(token, row_at(op.keys, row) + head * size, row_at(op.values, row) + head * size, size);
        }
    });
}

inline void run(const Step& step, const StoreKv& op) {
    if (op.cache.latent) return store_kv<KvLatent>(step, op);
    op.cache.bits == 8 ? store_kv<KvInt8>(step, op) : store_kv<KvF16>(step, op);
}

}  // namespace
}  // namespace stoker
