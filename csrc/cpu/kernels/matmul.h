// Matrix products. A task is one strip of weights times one block of tokens, so no sum is ever split between threads.
#pragma once

#include "rowwise.h"
#include "tiles.h"

namespace stoker {
namespace {

// A chunk of a strip stays in the first cache level while a block of tokens streams past it from the second.
constexpr int kChunkColumns = 512;
constexpr int kMaxBlockTiles = 264 / kTileTokens;
constexpr int kBlockActivationBytes = 600 << 10;
constexpr int kPrefetchDistance = 4096;

struct TokenBlock {
    const Rows& input;
    const Activations& activations;
    int first_tile, tokens;
};

// Up to so many tokens, unpacking codes in every tile costs less than unpacking them once into memory.
template <class F> constexpr int direct_tokens() { return F::kValues > kGroup ? 1 : F::kBytes > kGroup ? 16 : 2; }

template <int Most = kTileTokens, class Tile> INLINE void for_token_tiles(const TokenBlock& block, float* sums, Tile tile) {
    for (int token = 0; token < block.tokens; token += kTileTokens) {
        with_count<lesser(Most, kTileTokens)>(block.tokens - token, [&]<int Tokens>() INLINE_LAMBDA {
            tile.template operator()<Tokens>(block.first_tile + token / kTileTokens, sums + token * kStripRows);
        });
    }
}

template <class F> void multiply_strip(const uint8_t* strip, const TokenBlock& block, float* sums) {
    int width = block.input.width;
    int passes = divide_up(block.tokens, kTileTokens) * (kStripRows / kLanes / tile_vectors<F>(block.tokens));
    // Several passes over a chunk fetch the whole next one; a single pass only has to stay a little ahead.
    size_t distance = passes == 1 ? kPrefetchDistance : strip_bytes<F>(lesser(kChunkColumns, width));
    Prefetcher ahead{strip + distance, divide_up(F::kBytes * kGroup / F::kValues * kStripRows, 64 * passes), nullptr};

    for (int first = 0; first < width; first += kChunkColumns) {
        int columns = lesser(kChunkColumns, width - first);
        const uint8_t* chunk = strip + strip_bytes<F>(first);
        ahead.end = chunk + strip_bytes<F>(columns) + distance;
        if constexpr (kIsFloat<F>) {
            for_token_tiles(block, sums, [&]<int Tokens>(int tile, float* tile_sums) {
                float_tile<F, Tokens>(chunk, first, columns, block.input, tile, tile_sums, ahead);
            });
        } else if (block.tokens <= direct_tokens<F>()) {
            for_token_tiles<direct_tokens<F>()>(block, sums, [&]<int Tokens>(int tile, float* tile_sums) {
                integer_tile<Operands<F>, Tokens>(chunk, first, columns, block.activations, tile, tile_sums, ahead);
            });
        } else {
            using D = DecodedFrom<Operands<F>>;
            alignas(64) uint8_t decoded[kChunkColumns / kGroup * D::kBytes * kStripRows];
            decode_chunk<Operands<F>>(chunk, columns, decoded);
            for_token_tiles(block, sums, [&]<int Tokens>(int tile, float* tile_sums) {
                integer_tile<D, Tokens>(decoded, first, columns, block.activations, tile, tile_sums, ahead);
            });
        }
    }
}

// Multiplies one strip, and replaces each vector of its output by combine(old output, product).
template <class Merge> void project_strip(const Projection& projection, int strip, const TokenBlock& block, Merge merge) {
    alignas(64) float sums[kMaxBlockTiles * kTileTokens * kStripRows];
    const Matrix& weights = projection.weights;
    with_format(weights.format, [&]<class F>() {
        multiply_strip<F>(weights.data + strip * strip_bytes<F>(weights.columns), block, sums);
    });
    size_t stride = projection.output.stride;
    float* output = projection.output.data + block.first_tile * kTileTokens * stride + strip * kStripRows;
    const float* bias = projection.bias ? projection.bias + strip * kStripRows : nullptr;
    for (int token = 0; token < block.tokens; ++token, output += stride) {
        UNROLL for (int row = 0; row < kStripRows; row += kLanes) {
            Floats product = load(sums + token * kStripRows + row);
            write(output + row, merge(load(output + row), bias ? product + load(bias + row) : product));
        }
    }
}

constexpr bool is_gated(Combine combine) { return combine == Combine::SwiGlu || combine == Combine::GeGlu; }
constexpr bool is_quantized(const Matrix& weights) { return kFormats[int(weights.format)].values > 1; }

// A gated product takes this projection and the one after it.
inline void combine_strip(const Projection* projection, int strip, const TokenBlock& block, Combine combine) {
    if (combine == Combine::Add) {
        return project_strip(*projection, strip, block, [](Floats old, Floats product) { return old + product; });
    }
    if (Activation own = projection->activation; own != Activation::Identity) {
        return project_strip(*projection, strip, block, [=](Floats, Floats product) { return activate(product, own); });
    }
    project_strip(*projection, strip, block, [](Floats, Floats product) { return product; });
    if (!is_gated(combine)) return;
    Activation activation = combine == Combine::SwiGlu ? Activation::Silu : Activation::Gelu;
    project_strip(projection[1], strip, block, [=](Floats gate, Floats up) { return activate(gate, activation) * up; });
}

inline void project(Workers& workers, const Rows& input, const Projection* projections, int count, Combine combine) {
    if (input.count == 0) return;
    auto strips_of = [&](int i) { return divide_up(projections[i].weights.rows, kStripRows); };
    int strips = 0;
    bool quantized = false;
    for (int i = 0; i < count; ++i) {
        if (i == 0 || !is_gated(combine)) strips += strips_of(i);
        quantized |= is_quantized(projections[i].weights);
    }
    Activations activations = quantized ? quantize(workers, input, [&](int) { return input.count; }) : Activations{};

    int tiles = divide_up(input.count, kTileTokens), tile_bytes = kTileTokens * input.width * (quantized ? 1 : 4);
    int blocks = divide_up(tiles, lesser(kMaxBlockTiles, greater(8, kBlockActivationBytes / tile_bytes)));
    workers.run(blocks * strips, [&](int task) {
        int index = task / strips, strip = task % strips;
        int first_tile = tiles * index / blocks, end_tile = tiles * (index + 1) / blocks;
        int tokens = lesser(end_tile * kTileTokens, input.count) - first_tile * kTileTokens;
        TokenBlock block{input, activations, first_tile, tokens};

        int i = 0;
        while (strip >= strips_of(i)) strip -= strips_of(i++);
        combine_strip(projections + i, strip, block, combine);
    });
}

inline void project_groups(Workers& workers, const Rows& input, const Group* groups, int count, Combine combine,
                           const Rows& output) {
    static_assert(kMaxGroupTokens % kTileTokens == 0 && kMaxGroupTokens <= kMaxBlockTiles * kTileTokens);
    bool quantized = false;
    for (int i = 0; i < count; ++i) quantized |= is_quantized(groups[i].first) || is_quantized(groups[i].second);
    auto end_of = [&](int row) {
        const Group* group = groups;
        while (row >= group->first_row + group->count) ++group;
        return group->first_row + group->count;
    };
    Activations activations = quantized ? quantize(workers, input, end_of) : Activations{};
    int strips = divide_up(output.width, kStripRows);
    workers.run(count * strips, [&](int task) {
        const Group& group = groups[task / strips];
        Projection both[] = {{group.first, nullptr, output}, {group.second, nullptr, output}};
        combine_strip(both, task % strips, {input, activations, group.first_row / kTileTokens, group.count}, combine);
    });
}

}  // namespace
}  // namespace stoker
