// Translates the operations of a Python `Graph` into the kernels' arguments.
#include <algorithm>

#include "bindings.h"

namespace stoker {
namespace {

#define X(name) \
    Opcode opcode_of(const name&) { return Opcode::name; }
STOKER_OPERATIONS(X)
#undef X

template <class T> T field(nb::handle object, const char* name) { return nb::cast<T>(object.attr(name)); }

Activation activation_of(nb::handle op) {
    constexpr const char* kNames[] = {"identity", "silu", "gelu", "sigmoid", "tanh", "erf_gelu", "relu", "clamped_swiglu"};
    auto found = std::ranges::find(kNames, field<std::string>(op, "activation"));
    require(found != std::end(kNames), "unknown activation");
    return Activation(found - kNames);
}

KvCache cache_of(nb::handle op) {
    nb::object cache = op.attr("cache");
    auto integer = [&](const char* name) { return field<int>(cache, name); };
    return {integer("heads"),       integer("head_size"),           integer("bits"), integer("window"),
            integer("ring_blocks"), field<size_t>(cache, "offset"), field<size_t>(cache, "head_bytes"),
            field<bool>(cache, "latent")};
}

RowLog log_of(nb::handle op) { return {field<int>(op.attr("log"), "width"), field<size_t>(op.attr("log"), "offset")}; }

struct Compiler {
    Program& program;
    Array<const uint8_t, 1> weights;

    template <class T> const T& keep(T value) {
        auto kept = std::make_shared<T>(std::move(value));
        program.constants.push_back(kept);
        return *kept;
    }

    template <class T> List<T> list(std::vector<T> items) {
        const auto& kept = keep(std::move(items));
        return {kept.data(), int(kept.size())};
    }

    template <class Op> void add(Op op) { program.sections.back().operations.push_back({opcode_of(op), &keep(op)}); }

    const Rows& buffer(nb::handle index) {
        static const Rows absent{};
        return index.is_none() ? absent : program.buffers.at(nb::cast<size_t>(index)).rows;
    }

    // Copies an array, and pads each of its rows.
    const float* constant(nb::handle array) {
        if (array.is_none()) return nullptr;
        auto given = nb::cast<nb::ndarray<const float, nb::c_contig, nb::device::cpu>>(array);
        size_t width = given.shape(given.ndim() - 1);
        std::vector<float> copy(given.size() / width * padded(int(width)));
        for (size_t row = 0; row < given.size() / width; ++row) {
            std::copy_n(given.data() + row * width, width, copy.data() + row * padded(int(width)));
        }
        return keep(std::move(copy)).data();
    }

    Matrix matrix(nb::handle given) {
        Format format = format_named(field<std::string>(given, "format"));
        int rows = field<int>(given, "rows"), columns = field<int>(given, "columns");
        size_t offset = field<size_t>(given, "offset");
        require(offset <= weights.size() && packed_size(format, rows, columns) <= weights.size() - offset,
                "a matrix of that shape does not fit in the packed weights");
        return {weights.data() + offset, format, rows, columns, constant(given.attr("bias"))};
    }

    Product product(nb::handle given, const Rows& output) {
        Product product{matrix(given), output, field<int>(given, "target")};
        if (product.target < 0) return product;
        program.targets.resize(std::max(program.targets.size(), size_t(product.target) + 1));
        Matrix& known = program.targets[product.target];
        auto layout = [](const Matrix& one) { return std::tuple(one.format, one.rows, one.columns); };
        require(!known.rows || layout(known) == layout(product.matrix), "different matrices have the same target");
        known = product.matrix;
        return product;
    }

    void translate(nb::handle op);
};

void Compiler::translate(nb::handle op) {
    auto rows = [&](const char* name) -> const Rows& { return buffer(op.attr(name)); };
    auto floats = [&](const char* name) { return constant(op.attr(name)); };
    auto ints = [&](const char* name) { return list(field<std::vector<int>>(op, name)); };
    auto integer = [&](const char* name) { return field<int>(op, name); };
    auto real = [&](const char* name) { return field<float>(op, name); };
    auto length = [&](const char* name) { return int(nb::len(nb::object(op.attr(name)))); };
    auto matmul = [&](std::vector<Product> products, Epilogue epilogue, Activation activation) {
        bool gathered = program.buffers.at(field<size_t>(op, "x")).gathered;
        add(Matmul{rows("x"), list(std::move(products)), epilogue, activation, gathered});
    };
    std::string kind = field<std::string>(op.type(), "__name__");

    if (kind == "Embed") {
        add(Embed{matrix(op.attr("table")), rows("output")});
    } else if (kind == "Zeros") {
        add(Zeros{rows("output")});
    } else if (kind == "InputEmbeds") {
        add(InputEmbeds{rows("x")});
    } else if (kind == "GatherRows") {
        add(GatherRows{rows("x"), rows("output")});
    } else if (kind == "Concat") {
        std::vector<ColumnRange> parts;
        for (nb::handle part : op.attr("parts")) {
            parts.push_back({buffer(part[0]), nb::cast<int>(part[1]), nb::cast<int>(part[2])});
        }
        add(Concat{list(std::move(parts)), rows("output")});
    } else if (kind == "RmsNorm") {
        add(RmsNorm{rows("x"), floats("weight"), length("weight"), real("epsilon"), rows("output")});
    } else if (kind == "LayerNorm") {
        add(LayerNorm{rows("x"), floats("weight"), floats("bias"), real("epsilon"), rows("output")});
    } else if (kind == "Pointwise") {
        add(Pointwise{rows("x"), real("pre_scale"), activation_of(op), real("post_scale"), rows("times"), rows("plus"),
                      rows("output")});
    } else if (kind == "Clamp") {
        add(Clamp{rows("x"), real("low"), real("high"), rows("output")});
    } else if (kind == "Linear") {
        std::vector<Product> products;
        for (int i = 0; i < length("matrices"); ++i) {
            products.push_back(product(op.attr("matrices")[i], buffer(op.attr("outputs")[i])));
        }
        matmul(std::move(products), Epilogue::Store, activation_of(op));
    } else if (kind == "GatedLinear") {
        const Rows& output = rows("output");
        matmul({product(op.attr("gate"), output), product(op.attr("up"), output)}, Epilogue::Gate, activation_of(op));
    } else if (kind == "AddLinear") {
        matmul({product(op.attr("matrix"), rows("residual"))}, Epilogue::Add, Activation::Identity);
    } else if (kind == "HeadLinear") {
        std::vector<Matrix> matrices;
        for (nb::handle one : op.attr("matrices")) matrices.push_back(matrix(one));
        add(HeadLinear{rows("x"), list(std::move(matrices)), rows("output")});
    } else if (kind == "Route") {
        nb::object scoring = op.attr("scoring");
        add(Route{rows("scores"), floats("scales"), constant(scoring.attr("bias")),
                  field<std::string>(scoring, "function") == "sigmoid", field<bool>(scoring, "normalize"),
                  field<float>(scoring, "epsilon"), field<int>(scoring, "groups"), field<int>(scoring, "top_groups"),
                  rows("chosen"), rows("weights")});
    } else if (kind == "Experts") {
        std::vector<Expert> experts;
        for (nb::handle one : op.attr("experts")) experts.push_back({matrix(one[0]), matrix(one[1]), matrix(one[2])});
        add(Experts{rows("x"), rows("chosen"), rows("weights"), list(experts), activation_of(op), rows("output")});
    } else if (kind == "RopeTable") {
        add(RopeTable{floats("frequencies"), ints("axes"), real("magnitude"), real("growth"), integer("period"),
                      rows("output")});
    } else if (kind == "Rope") {
        add(Rope{rows("x"), rows("table"), integer("head_size")});
    } else if (kind == "StoreKV") {
        add(StoreKv{rows("keys"), rows("values"), cache_of(op)});
    } else if (kind == "Attention") {
        add(Attention{rows("queries"), cache_of(op), real("scale"), integer("first_position"), integer("end_position"),
                      field<bool>(op, "selected_only"), field<bool>(op, "causal"), integer("radius"), real("softcap"),
                      floats("sinks"), floats("position_bias"), integer("bias_distance"), rows("output")});
    } else if (kind == "Convolution") {
        add(Convolution{rows("x"), floats("taps"), floats("bias"), length("taps"), activation_of(op), log_of(op),
                        rows("output")});
    } else if (kind == "DeltaRule") {
        nb::object state = op.attr("state");
        add(DeltaRule{rows("qkv"), rows("decays"), rows("beta"), field<int>(state, "key_heads"),
                      field<int>(state, "key_size"), field<int>(state, "value_size"), ints("key_head_of"),
                      floats("decay_rates"), floats("decay_biases"), floats("skips"), field<size_t>(state, "offset"),
                      log_of(state), rows("output")});
    } else if (kind == "PreviousRows") {
        add(PreviousRows{rows("x"), log_of(op), rows("output")});
    } else if (kind == "LogRows") {
        add(LogRows{rows("x"), log_of(op)});
    } else {
        throw std::invalid_argument("the CPU backend has no operation " + kind);
    }
}

}  // namespace

StepLimits limits_of(nb::handle limits) {
    return {field<size_t>(limits, "vocab_size"), field<int>(limits, "input_embeds_width"),
            field<int>(limits, "position_axes"), field<size_t>(limits, "block_bytes"),
            field<size_t>(limits, "slot_bytes"), field<int>(limits, "max_span"), field<int>(limits, "end_position")};
}

Adapter make_adapter(const Program& program, nb::dict terms) {
    using Arrays = std::tuple<Array<const uint8_t, 1>, Array<const uint8_t, 1>, Array<const float, 1>>;
    auto arrays = std::make_shared<std::vector<Arrays>>();
    Adapter adapter{&program, std::vector<LowRank>(program.targets.size()), arrays};
    for (auto [key, term] : terms) {
        size_t target = nb::cast<size_t>(key);
        require(target < program.targets.size() && program.targets[target].rows, "no matmul has that target");
        const auto& [a, b, scales] = arrays->emplace_back(nb::cast<Arrays>(term));
        const Matrix& matrix = program.targets[target];
        bool quantized = kFormats[int(matrix.format)].values > 1;
        size_t rank = scales.size(), bytes = quantized ? rank : 2 * rank;
        require(rank % kRankGroup == 0 && a.size() == bytes * matrix.columns && b.size() == bytes * padded(matrix.rows),
                "a low-rank term does not match its matrix");
        adapter.terms[target] = {int(rank), quantized, a.data(), b.data(), scales.data()};
    }
    return adapter;
}

void compile(Program& program, nb::handle graph, Array<const uint8_t, 1> weights,
             const std::vector<size_t>& allocations) {
    for (nb::handle buffer : graph.attr("buffers")) {
        size_t allocation = allocations.at(program.buffers.size());
        program.allocations.resize(std::max(program.allocations.size(), allocation + 1));
        program.buffers.push_back({field<int>(buffer, "width"), field<bool>(buffer, "gathered"),
                                   field<size_t>(buffer, "section"), allocation});
    }
    Compiler compiler{program, weights};
    compiler.keep(weights);
    for (nb::handle operations : graph.attr("sections")) {
        program.sections.push_back({{}, limits_of(graph.attr("step_limits")(program.sections.size()))});
        for (nb::handle operation : operations) compiler.translate(operation);
    }
}

}  // namespace stoker
