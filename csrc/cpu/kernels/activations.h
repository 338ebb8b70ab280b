// Quantizes the matmul's input to int8. Each group of 32 values has its own scale, which tokens never share.
#pragma once

#include "../operations.h"
#include "../vec/vec.h"

namespace stoker {
namespace {

// With a fast `fma`, an integer dot product is accumulated on top of the bits of kIntegerFloat. Read as a
// float, the result is then kIntegerFloat + the dot product, which saves a conversion.
constexpr int32_t kSumBase = kFastFma ? kIntegerFloatBits : 0;

// A weight is proportional to code - offset, but `dot` multiplies by the plain code. To correct for that, the
// accumulator of a sub-block starts at kSumBase - offset * (the sum of its activation codes).
//
// These start values are precomputed, in one array ("plane") for each kind of sub-block that the formats have. A
// sub-block of 16 values covers only one half of a group.
struct StartKind {
    int offset;
    bool first_half, second_half;
};
constexpr StartKind kStartKinds[] = {{0, true, true},   {8, true, true},   {16, true, true},
                                     {128, true, true}, {32, true, false}, {32, false, true}};
constexpr int kStartPlanes = sizeof kStartKinds / sizeof *kStartKinds;

// Returns the first plane for this offset.
constexpr int start_plane(int offset) {
    int plane = 0;
    while (kStartKinds[plane].offset != offset) ++plane;
    return plane;
}

// Each array has one entry per group, in the order [tile of kTileTokens tokens][group of columns][token in the tile].
struct QuantizedInput {
    int8_t* codes;  // kQuantGroup per entry
    float* scales;
    float* totals;    // scale * the sum of the codes, for formats with a minimum
    int32_t* starts;  // kStartPlanes such arrays
    size_t tile_stride, plane_stride;  // in entries
};

// `half_sums` receives the sum of the first 16 codes, plus the sum of the last 16 shifted left by 16 bits.
INLINE void quantize_group(const float* values, int8_t* codes, float& scale, int32_t& half_sums) {
    constexpr int kVectors = kQuantGroup / kLanes;
    Floats largest = abs(load(values));
    UNROLL for (int v = 1; v < kVectors; ++v) largest = max_magnitude(largest, abs(load(values + v * kLanes)));
    scale = scalar_max(reduce_max_magnitude(largest), 1e-20f) * (1.f / 127);
    Floats inverse = splat(1.f / scale);
    Words sums{};  // A NaN rounds to any integer, so the sum must be free to wrap around.
    UNROLL for (int v = 0; v < kVectors; ++v) {
        Ints rounded = round_to_ints(load(values + v * kLanes) * inverse);
        store_i8(codes + v * kLanes, rounded);
        sums += Words(rounded) << (v < kVectors / 2 ? 0 : 16);  // so that one reduction sums both halves
    }
    half_sums = int32_t(reduce_add(sums)[0]);
}

inline void quantize_tile(const Rows& input, int tile, int tokens, const QuantizedInput& out) {
    size_t first = tile * out.tile_stride;
    for (int token = 0; token < tokens; ++token) {
        const float* row = input.data + size_t(tile * kTileTokens + token) * input.stride;
        for (int group = 0; group < input.width / kQuantGroup; ++group) {
            size_t index = first + group * kTileTokens + token;
            quantize_group(row + group * kQuantGroup, out.codes + index * kQuantGroup, out.scales[index],
                           out.starts[index]);
        }
    }
    // So far, the first plane holds the half sums. This pass derives the totals and all planes from them.
    for (size_t index = first; index < first + out.tile_stride; index += kLanes) {
        Ints half_sums = read<Ints>(out.starts + index);
        Ints low = Ints(Words(half_sums) << 16) >> 16;
        Ints high = Ints(Words(half_sums) - Words(low)) >> 16;
        Ints in_use = (lane_numbers() + int32_t(index - first)) % kTileTokens < tokens;
        write(out.totals + index, Floats(read<Ints>(out.scales + index) & in_use) * to_floats(low + high));
        UNROLL for (int plane = 0; plane < kStartPlanes; ++plane) {
            StartKind kind = kStartKinds[plane];
            Ints sum = (kind.first_half ? low : Ints{}) + (kind.second_half ? high : Ints{});
            write(out.starts + plane * out.plane_stride + index, kSumBase - kind.offset * sum);
        }
    }
}

// Quantizes `input` into the thread pool's scratch memory. The input may have padding rows at the end of a tile: given
// a tile's first row, end_of(row) returns the end of the valid rows that start there.
template <class End> QuantizedInput quantize(ThreadPool& threads, const Rows& input, End end_of) {
    int tiles = divide_up(input.count, kTileTokens);
    QuantizedInput out;
    out.tile_stride = divide_up(input.width / kQuantGroup * kTileTokens, 16) * 16;
    out.plane_stride = tiles * out.tile_stride;
    size_t entries = out.plane_stride;
    out.codes = static_cast<int8_t*>(threads.scratch(entries * (kQuantGroup + 4 * (2 + kStartPlanes))));
    out.scales = reinterpret_cast<float*>(out.codes + entries * kQuantGroup);
    out.totals = out.scales + entries;
    out.starts = reinterpret_cast<int32_t*>(out.totals + entries);
    threads.run(tiles, [&](int tile) {
        quantize_tile(input, tile, scalar_min(kTileTokens, end_of(tile * kTileTokens) - tile * kTileTokens), out);
    });
    return out;
}

}  // namespace
}  // namespace stoker
