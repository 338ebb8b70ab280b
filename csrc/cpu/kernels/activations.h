// Activations as the int8 matmul reads them: one scale per 32 values, never shared between tokens.
#pragma once

#include "../kernels.h"
#include "../vec/vec.h"

namespace stoker {
namespace {

constexpr int kGroup = 32;

// With a fused multiply-add, integer sums are built inside the bits of a float, which saves converting them.
constexpr int32_t kSumBase = kFusedMultiplyAdd ? kIntegerFloatBits : 0;

// A run's integer sum starts at kSumBase - offset * (sum of its activations). Each kind of run has a plane of starts.
struct StartKind {
    int offset;
    bool first_half, second_half;
};
constexpr StartKind kStartKinds[] = {{0, true, true},   {8, true, true},   {16, true, true},
                                     {128, true, true}, {32, true, false}, {32, false, true}};
constexpr int kStartPlanes = sizeof kStartKinds / sizeof *kStartKinds;

constexpr int start_plane(int offset) {
    int plane = 0;
    while (kStartKinds[plane].offset != offset) ++plane;
    return plane;
}

// Every array is indexed by "slot": [tile of kTileTokens tokens][group of 32 columns][token in the tile].
struct Activations {
    int8_t* codes;
    float* scales;
    float* totals;  // scale * sum of codes
    int32_t* starts;
    size_t tile_slots, plane_slots;
};

INLINE void quantize_group(const float* values, int8_t* codes, float& scale, int32_t& half_sums) {
    constexpr int kVectors = kGroup / kLanes;
    Floats largest = magnitude(load(values));
    UNROLL for (int v = 1; v < kVectors; ++v) largest = max(largest, magnitude(load(values + v * kLanes)));
    scale = greater(reduce_max(largest), 1e-20f) * (1.f / 127);
    Floats inverse = splat(1.f / scale);
    Ints sums{};
    UNROLL for (int v = 0; v < kVectors; ++v) {
        Ints rounded = round_to_ints(load(values + v * kLanes) * inverse);
        store_i8(codes + v * kLanes, rounded);
        sums += v < kVectors / 2 ? rounded : Ints(Words(rounded) << 16);  // one reduction serves both halves
    }
    half_sums = reduce_add(sums);
}

inline void quantize_tile(const Rows& input, int tile, int tokens, const Activations& out) {
    size_t first = tile * out.tile_slots;
    for (int token = 0; token < tokens; ++token) {
        const float* row = input.data + size_t(tile * kTileTokens + token) * input.stride;
        for (int group = 0; group < input.width / kGroup; ++group) {
            size_t slot = first + group * kTileTokens + token;
            quantize_group(row + group * kGroup, out.codes + slot * kGroup, out.scales[slot], out.starts[slot]);
        }
    }
    for (size_t slot = first; slot < first + out.tile_slots; slot += kLanes) {
        Ints both = read<Ints>(out.starts + slot);
        Ints low = Ints(Words(both) << 16) >> 16, high = Ints(Words(both) - Words(low)) >> 16;
        Ints in_use = (lane_numbers() + int32_t(slot - first)) % kTileTokens < tokens;
        write(out.totals + slot, Floats(read<Ints>(out.scales + slot) & in_use) * to_floats(low + high));
        UNROLL for (int plane = 0; plane < kStartPlanes; ++plane) {
            StartKind kind = kStartKinds[plane];
            Ints sum = (kind.first_half ? low : Ints{}) + (kind.second_half ? high : Ints{});
            write(out.starts + plane * out.plane_slots + slot, kSumBase - kind.offset * sum);
        }
    }
}

// `end_of(row)` says where the rows in use end that follow on from the first row of a tile.
template <class End> Activations quantize(Workers& workers, const Rows& input, End end_of) {
    int tiles = divide_up(input.count, kTileTokens);
    Activations out;
    out.tile_slots = divide_up(input.width / kGroup * kTileTokens, 16) * 16;
    size_t slots = out.plane_slots = tiles * out.tile_slots;
    out.codes = static_cast<int8_t*>(workers.scratch(slots * (kGroup + 4 * (2 + kStartPlanes))));
    out.scales = reinterpret_cast<float*>(out.codes + slots * kGroup);
    out.totals = out.scales + slots;
    out.starts = reinterpret_cast<int32_t*>(out.totals + slots);
    workers.run(tiles, [&](int tile) {
        quantize_tile(input, tile, lesser(kTileTokens, end_of(tile * kTileTokens) - tile * kTileTokens), out);
    });
    return out;
}

}  // namespace
}  // namespace stoker
