// The matmul. A task multiplies one strip of weights by one "panel" of consecutive tokens, so no sum is ever split
// between threads. It walks the strip in chunks of columns, and each chunk in the register tiles of tiles.h.
#pragma once

#include "lora.h"
#include "rowwise.h"
#include "tiles.h"

namespace stoker {
namespace {

// These sizes keep a chunk of weights in the L1 cache while a panel's activations stream from the L2 cache.
constexpr int kChunkColumns = 512;
constexpr int kMaxPanelTiles = 264 / kTileTokens;
constexpr int kPanelActivationBytes = 600 << 10;

struct TokenPanel {
    const Rows& input;
    const QuantizedInput& int8_input;
    int first_tile, tokens;
    const LowRankTerms* terms = nullptr;
};

// Returns the most tokens for which tiles read the packed weights directly. With more, it is cheaper to unpack each
// chunk once into a buffer.
template <class F> constexpr int direct_tokens() {
    if (F::kValues > kQuantGroup) return kUnderFourBits<F> ? 1 : kSuperBlockTokens;
    return F::kBytes > kQuantGroup ? 16 : kTileTokens;  // Q8_0 needs almost no unpacking
}

// Calls tile.operator()<tokens in the tile>(tile index, the tile's sums) for each tile of tokens in the panel.
template <int Max = kTileTokens, class Tile>
INLINE void for_token_tiles(const TokenPanel& panel, float* sums, FactorPrefetcher& factors, Tile tile) {
    for (int token = 0; token < panel.tokens; token += kTileTokens) {
        factors.step();
        with_count<scalar_min(Max, kTileTokens)>(panel.tokens - token, [&]<int Tokens>() INLINE_LAMBDA {
            tile.template operator()<Tokens>(panel.first_tile + token / kTileTokens, sums + token * kStripRows);
        });
    }
}

template <class F>
void multiply_strip(const uint8_t* strip, const TokenPanel& panel, float* sums, FactorPrefetcher& factors) {
    int width = panel.input.width;
    int passes = divide_up(panel.tokens, kTileTokens) * (kStripRows / kLanes / tile_vectors<F>(panel.tokens));
    if constexpr (!kIsFloat<F>) passes += panel.tokens > direct_tokens<F>();  // Unpacking is a pass too.
    // Several passes over a chunk have time to prefetch the whole next chunk. A single pass stays 32 columns ahead,
    // or one quantization block if that is more, because it reads a block's fields out of order.
    int columns_ahead = passes == 1 ? scalar_max(F::kValues, kQuantGroup) : scalar_min(kChunkColumns, width);
    size_t distance = strip_bytes<F>(columns_ahead);
    constexpr int kStepBytes = F::kBytes * kQuantGroup / F::kValues * kStripRows;  // 32 columns of the strip
    Prefetcher ahead{strip + distance, divide_up(kStepBytes, 64 * passes), nullptr};

    for (int first = 0; first < width; first += kChunkColumns) {
        int columns = scalar_min(kChunkColumns, width - first);
        const uint8_t* chunk = strip + strip_bytes<F>(first);
        ahead.end = chunk + strip_bytes<F>(columns) + distance;
        if constexpr (kIsFloat<F>) {
            for_token_tiles(panel, sums, factors, [&]<int Tokens>(int tile, float* tile_sums) {
                float_tile<F, Tokens>(chunk, first, columns, panel.input, tile, tile_sums, ahead);
            });
        } else if (panel.tokens <= direct_tokens<F>()) {
            for_token_tiles<direct_tokens<F>()>(panel, sums, factors, [&]<int Tokens>(int tile, float* tile_sums) {
                integer_tile<Operands<F>, Tokens>(chunk, first, columns, panel.int8_input, tile, tile_sums, ahead);
            });
        } else {
            using D = DecodedFrom<Operands<F>>;
            alignas(64) uint8_t decoded[kChunkColumns / kQuantGroup * D::kBytes * kStripRows];
            decode_chunk<Operands<F>>(chunk, columns, decoded, ahead);
            for_token_tiles(panel, sums, factors, [&]<int Tokens>(int tile, float* tile_sums) {
                integer_tile<D, Tokens>(decoded, first, columns, panel.int8_input, tile, tile_sums, ahead);
            });
        }
    }
}

// Multiplies one strip, and replaces each vector of its output with merge(old output, product).
template <class Merge> void linear_strip(const Product& op, int strip, const TokenPanel& panel, Merge merge) {
    alignas(64) float sums[kMaxPanelTiles * kTileTokens * kStripRows];
    const Matrix& weights = op.matrix;
    FactorPrefetcher factors;
    if (panel.terms) {
        int tiles = divide_up(panel.tokens, kTileTokens) * scalar_max(1, weights.columns / kChunkColumns);
        factors = {*panel.terms, op.target, strip, tiles};
    }
    with_format(weights.format, [&]<class F>() {
        multiply_strip<F>(weights.data + strip * strip_bytes<F>(weights.columns), panel, sums, factors);
    });
    if (panel.terms) panel.terms->expand(op, strip, panel.first_tile * kTileTokens, panel.tokens, sums);
    size_t stride = op.output.stride;
    float* output = op.output.data + panel.first_tile * kTileTokens * stride + strip * kStripRows;
    const float* bias = weights.bias ? weights.bias + strip * kStripRows : nullptr;
    for (int token = 0; token < panel.tokens; ++token, output += stride) {
        UNROLL for (int row = 0; row < kStripRows; row += kLanes) {
            Floats product = load(sums + token * kStripRows + row);
            Floats merged = merge(load(output + row), bias ? product + load(bias + row) : product);
            write(output + row, zero_padding(merged, weights.rows - strip * kStripRows - row));
        }
    }
}

// Returns the planes of start values that a product with these weights reads. Float weights read none.
inline PlaneSet start_planes(const Matrix& weights) {
    PlaneSet planes = 0;
    with_format(weights.format, [&]<class F>() {
        if constexpr (!kIsFloat<F>) planes = (F::kSubValues == kQuantGroup ? 1 : 3) << Operands<F>::kStartPlane;
    });
    return planes;
}

// Computes one strip of the output. Epilogue::Gate takes the gate from op[0] and the up projection from op[1].
inline void run_strip(const Product* op, int strip, const TokenPanel& panel, Epilogue epilogue, Activation activation) {
    if (epilogue == Epilogue::Add) {
        return linear_strip(*op, strip, panel, [](Floats old, Floats product) { return old + product; });
    }
    if (epilogue == Epilogue::Store && activation != Activation::Identity) {
        return linear_strip(*op, strip, panel, [=](Floats, Floats product) { return activate(product, activation); });
    }
    linear_strip(*op, strip, panel, [](Floats, Floats product) { return product; });
    if (epilogue != Epilogue::Gate) return;
    linear_strip(op[1], strip, panel, [=](Floats gate, Floats up) {
        return activate(gate, activation) * gated_factor(up, activation);
    });
}

inline void run(const Step& step, const Matmul& op) {
    const Rows& input = op.x;
    if (input.count == 0) return;
    auto strips_of = [&](int i) { return divide_up(op.products[i].matrix.rows, kStripRows); };
    int strips = 0;
    PlaneSet planes = 0;
    for (int i = 0; i < op.products.count; ++i) {
        if (i == 0 || op.epilogue != Epilogue::Gate) strips += strips_of(i);
        planes |= start_planes(op.products[i].matrix);
    }
    bool quantized = planes != 0;
    LowRankTerms terms(step, op);
    if (!terms.empty()) planes |= 1 << kFactorPlane;
    auto end_of = [&](int) { return input.count; };
    QuantizedInput int8_input = quantized ? quantize(step.threads, input, end_of, planes) : QuantizedInput{};
    if (!terms.empty()) terms.shrink(step.threads, int8_input);

    int tiles = divide_up(input.count, kTileTokens);
    int tile_bytes = kTileTokens * input.width * (quantized ? 1 : 4);
    int panels = divide_up(tiles, scalar_min(kMaxPanelTiles, scalar_max(8, kPanelActivationBytes / tile_bytes)));
    step.threads.run(panels, strips, [&](int index, int strip) {
        int first_tile = tiles * index / panels;
        int end_tile = tiles * (index + 1) / panels;
        int tokens = scalar_min(end_tile * kTileTokens, input.count) - first_tile * kTileTokens;
        TokenPanel panel{input, int8_input, first_tile, tokens, terms.empty() ? nullptr : &terms};

        // Find the product that this strip belongs to, and make `strip` relative to it.
        int i = 0;
        while (strip >= strips_of(i)) {
            strip -= strips_of(i);
            ++i;
        }
        run_strip(&op.products[i], strip, panel, op.epilogue, op.activation);
    });
}

}  // namespace
}  // namespace stoker
