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
constexpr StartKind kStartKinds[] = {{0, true, true},   {8, true, true},   {16, true, true},  {32, true, true},
                                     {64, true, true},  {128, true, true}, {0, true, false},  {0, false, true},
                                     {16, true, false}, {16, false, true}, {32, true, false}, {32, false, true},
                                     {64, true, false}, {64, false, true}};
constexpr int kStartPlanes = sizeof kStartKinds / sizeof *kStartKinds;

// Returns the first plane for sub-blocks with this offset and size.
constexpr int start_plane(int offset, int sub_values) {
    bool whole = sub_values == kQuantGroup;
    int plane = 0;
    while (kStartKinds[plane].offset != offset || kStartKinds[plane].second_half != whole) ++plane;
    return plane;
}

using PlaneSet = uint32_t;  // Bit i stands for plane i.

// Each array has one entry per group, in the order [tile][group of columns][token in the tile]. A tile has up to
// kTileTokens tokens, and its entries are contiguous however many it has.
struct QuantizedInput {
    int8_t* codes;  // kQuantGroup per entry
    float* scales;
    float* totals;    // three planes for formats with a minimum: scale * the sum of all codes, and of each half's
    int32_t* starts;  // kStartPlanes planes
    size_t tile_stride, plane_stride;  // in entries
    PlaneSet planes;                   // Only these are written, and none whose offset is 0.
};

// Quantizes kLanes groups into the entries from `first` on. Taking them together makes their reductions cheap.
INLINE void quantize_groups(const float* const (&groups)[kLanes], size_t first, const QuantizedInput out) {
    constexpr int kVectors = kQuantGroup / kLanes;
    Floats largest[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) {
        largest[i] = abs(load(groups[i]));
        UNROLL for (int v = 1; v < kVectors; ++v) {
            largest[i] = max_magnitude(largest[i], abs(load(groups[i] + v * kLanes)));
        }
    }
    Reduced<kLanes> magnitudes(largest, [](Floats a, Floats b) INLINE_LAMBDA { return max_magnitude(a, b); });
    Floats scales = max_magnitude(magnitudes.vectors[0], splat(1e-20f)) * (1.f / 127);
    alignas(64) float inverses[kLanes];
    write(inverses, 1.f / scales);

    // A group's last 16 codes are summed in the upper 16 bits, so that one reduction sums both halves. A NaN rounds to
    // any integer, so the sums must be free to wrap around.
    Words sums[kLanes] = {};
    UNROLL for (int i = 0; i < kLanes; ++i) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
            Ints rounded = round_to_ints(load(groups[i] + v * kLanes) * inverses[i]);
            store_i8(out.codes + (first + i) * kQuantGroup + v * kLanes, rounded);
            sums[i] += Words(rounded) << (v < kVectors / 2 ? 0 : 16);
        }
    }
    Words both = Reduced<kLanes, Words>(sums, [](Words a, Words b) INLINE_LAMBDA { return a + b; }).vectors[0];
    Ints low = Ints(both << 16) >> 16;
    Ints high = Ints(both - Words(low)) >> 16;
    write(out.scales + first, scales);
    write(out.totals + first, scales * to_floats(low + high));
    if (out.planes >> start_plane(0, kQuantGroup / 2) & 1) {
        write(out.totals + out.plane_stride + first, scales * to_floats(low));
        write(out.totals + 2 * out.plane_stride + first, scales * to_floats(high));
    }
    UNROLL for (int plane = 0; plane < kStartPlanes; ++plane) {
        StartKind kind = kStartKinds[plane];
        if (kind.offset == 0 || !(out.planes >> plane & 1)) continue;
        Ints sum = (kind.first_half ? low : Ints{}) + (kind.second_half ? high : Ints{});
        write(out.starts + plane * out.plane_stride + first, kSumBase - kind.offset * sum);
    }
}

// Quantizes a tile's groups of columns from `first_group`, which is a multiple of kLanes, to `end_group`.
inline void quantize_tile(const Rows& input, int tile, int tokens, int first_group, int end_group,
                          const QuantizedInput& out) {
    const float* first_row = input.data + size_t(tile) * kTileTokens * input.stride;
    int group = first_group, token = 0;
    for (int entry = first_group * tokens; entry < end_group * tokens; entry += kLanes) {
        const float* groups[kLanes];
        for (const float*& values : groups) {
            // Spare entries at the end of the tile repeat its last group.
            values = first_row + size_t(token) * input.stride + scalar_min(group, end_group - 1) * kQuantGroup;
            if (++token == tokens) token = 0, ++group;
        }
        quantize_groups(groups, tile * out.tile_stride + entry, out);
    }
}

// Quantizes `input` into the thread pool's scratch memory. The input may have padding rows at the end of a tile: given
// a tile's first row, end_of(row) returns the end of the valid rows that start there.
template <class End> QuantizedInput quantize(ThreadPool& threads, const Rows& input, End end_of, PlaneSet planes) {
    int tiles = divide_up(input.count, kTileTokens);
    QuantizedInput out;
    out.planes = planes;
    out.tile_stride = divide_up(input.width / kQuantGroup * kTileTokens, 16) * 16;
    out.plane_stride = tiles * out.tile_stride;
    size_t entries = out.plane_stride;
    out.codes = static_cast<int8_t*>(threads.scratch(entries * (kQuantGroup + 4 * (4 + kStartPlanes))));
    out.scales = reinterpret_cast<float*>(out.codes + entries * kQuantGroup);
    out.totals = out.scales + entries;
    out.starts = reinterpret_cast<int32_t*>(out.totals + 3 * entries);
    // If there are fewer tiles than threads, and enough work to outweigh the cost of a job, tiles are cut by columns.
    constexpr size_t kMinJobValues = 8192;
    int groups = input.width / kQuantGroup;
    int wanted_parts = size_t(input.count) * input.width < kMinJobValues ? 1 : divide_up(threads.size(), tiles);
    int part_groups = divide_up(groups, 16 * wanted_parts) * 16, parts = divide_up(groups, part_groups);
    threads.run(tiles * parts, [&](int task) {
        int tile = task / parts, first = task % parts * part_groups;
        int tokens = scalar_min(kTileTokens, end_of(tile * kTileTokens) - tile * kTileTokens);
        quantize_tile(input, tile, tokens, first, scalar_min(first + part_groups, groups), out);
    });
    return out;
}

}  // namespace
}  // namespace stoker
