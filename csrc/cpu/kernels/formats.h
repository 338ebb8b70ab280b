// Applies the readers of the weight formats to kLanes rows at once, one row per lane.
#pragma once

#include "../operations.h"
#include "../vec/vec.h"
// This needs the names of vec.h.
#include "../../common/grid_formats.h"

namespace stoker {
namespace {

// One quantization block from each of the kLanes rows that start at `row` of a strip.
template <class Byte> struct BasicQuantBlock {
    Byte* base;
    int row;

    INLINE Byte* field(int offset, int size) const { return base + offset * kStripRows + row * size; }
    INLINE Ints word(int offset) const { return read<Ints>(field(offset, 4)); }
    INLINE Ints u16(int offset) const { return load_u16(field(offset, 2)); }
    INLINE Ints i8(int offset) const { return load_i8(field(offset, 1)); }
    INLINE Floats half(int offset) const { return load_f16(field(offset, 2)); }
};
using QuantBlock = BasicQuantBlock<const uint8_t>;

// The fields of one lane, as scalars. Adding the lane last lets all lanes share an address register.
struct RowBlock {
    QuantBlock block;
    int lane;

    INLINE uint32_t u16(int offset) const { return read<uint16_t>(block.field(offset, 2) + 2 * lane); }
};

// Loads only the bytes that hold the bits. Whole words would be kept for their other bits, and so spill registers.
INLINE uint32_t word_bits(RowBlock row, int offset, int first, int count) {
    const uint8_t* from = row.block.field(offset, 4) + 4 * row.lane + first / 8;
    return (first % 8 + count <= 8 ? *from : read<uint16_t>(from)) >> first % 8 & ((1 << count) - 1);
}

// For table look-ups, scalar loads are faster than a gather instruction on AMD's processors and on many of Intel's.
template <class Body> INLINE Words each_row(QuantBlock block, Body body) {
    return each_lane<Words>([&](int lane) INLINE_LAMBDA { return body(RowBlock{block, lane}); });
}

// Calls body.operator()<F>() where F is the reader of `format`.
template <class Body> INLINE void with_format(Format format, Body body) {
#define X(name, values, bytes) \
    case Format::name: return body.template operator()<name>();
    switch (format) { STOKER_FORMATS(X) }
#undef X
}

}  // namespace
}  // namespace stoker
