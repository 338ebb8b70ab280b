// The Python module.
#include "bindings.h"
#include "cpu/trace.h"

using namespace nb::literals;

namespace stoker {

Format format_named(const std::string& name) {
    for (size_t i = 0; i < std::size(kFormats); ++i) {
        if (name == kFormats[i].name) return Format(i);
    }
    throw std::invalid_argument("unknown weight format " + name);
}

size_t packed_size(Format format, int64_t rows, int64_t columns) {
    FormatInfo info = kFormats[int(format)];
    require(rows > 0 && columns > 0 && columns % info.values == 0, "a matrix's shape does not match its format");
    return size_t(padded(int(rows))) * (columns / info.values) * info.bytes;
}

namespace {

const Kernels& kernels_named(const std::string& name) {
    for (auto kernels = supported_kernels(); *kernels; ++kernels) {
        if (name == (*kernels)->name) return **kernels;
    }
    throw std::invalid_argument("this processor cannot run " + name);
}

using Groups = std::vector<std::tuple<int, std::vector<int>>>;

void make_device(Device* self, const std::string& isa, const Groups& given) {
    std::vector<ThreadGroup> groups;
    for (const auto& [threads, cpus] : given) {
        require(threads > 0, "a group has no threads");
        groups.push_back({threads, cpus.data(), int(cpus.size())});
    }
    require(!groups.empty(), "a device needs a group of threads");
    new (self) Device{kernels_named(isa), ThreadPool(groups.data(), int(groups.size()))};
}

auto trace(Device& device, int threads, nb::callable function) {
    require(threads > 0, "a trace needs a thread");
    Trace trace{threads};
    trace.events.reserve(1 << 16);  // Growing would count as a task's time.
    auto stop = [](ThreadPool* pool) { pool->trace = nullptr; };
    std::unique_ptr<ThreadPool, decltype(stop)> tracing(&device.threads);
    tracing->trace = &trace;
    record(&trace, "start");
    function();
    record(&trace, "end");
    return trace.events;
}

void encode(Device& device, Array<const float, 2> weights, Array<const float, 1> importance, const std::string& name,
            Array<uint8_t, 1> packed) {
    Format format = format_named(name);
    int rows = int(weights.shape(0));
    int columns = int(weights.shape(1));
    require(packed.size() == packed_size(format, rows, columns), "packed weights do not match their shape");
    require(rows % kStripRows == 0 && importance.size() == size_t(columns),
            "encoding needs whole strips, and one importance per column");
    nb::gil_scoped_release unlocked;
    Rows input{const_cast<float*>(weights.data()), rows, columns, columns};
    if (!device.kernels.encode(device.threads, input, importance.data(), format, packed.data())) {
        throw std::invalid_argument("no encoder for " + name);
    }
    device.threads.pause();
}

// A `Step` of src/stoker/runtimes/native/backend.py, whose slots are of the type Slot.
template <class Slot>
using StepTuple = std::tuple<std::vector<int32_t>,
                             std::vector<std::tuple<int, int, Array<const int32_t, 1>, std::optional<Slot>, int, int>>,
                             std::vector<int32_t>, std::vector<std::tuple<int, Array<const float, 2>, bool>>,
                             std::optional<Array<const int32_t, 2>>, nb::sequence>;
using HostSlot = Array<uint8_t, 1>;
using DeviceSlot = std::tuple<uint64_t, size_t>;  // its address and its size

void set_slot(Sequence& sequence, const HostSlot& slot) {
    sequence.slot = slot.data(), sequence.slot_bytes = slot.size();
}
void set_slot(Sequence& sequence, const DeviceSlot& slot) { sequence.slot_bytes = std::get<1>(slot); }

template <class Slot>
StepInput read_step(const StepTuple<Slot>& step, uint8_t* pool, size_t blocks, size_t block_bytes) {
    const auto& [tokens, sequences, selected, input_embeds, positions, adapters] = step;
    StepInput input{tokens, selected, {}, {}, {}, pool, blocks, block_bytes};
    for (const auto& [count, position, table, slot, committed_len, commit_to] : sequences) {
        input.sequences.push_back(
            {count, position, {table.data(), table.size()}, nullptr, 0, committed_len, commit_to});
        if (slot) set_slot(input.sequences.back(), *slot);
    }
    for (const auto& [first_row, rows, bidirectional] : input_embeds) {
        require(rows.shape(0) <= tokens.size(), "input embeddings are outside the step");
        input.input_embeds.push_back({first_row, int(rows.shape(0)), int(rows.shape(1)), rows.data(), bidirectional});
    }
    if (positions) {
        require(positions->shape(0) == tokens.size(), "the positions need one row for each token");
        input.positions = {positions->data(), positions->size()};
    }
    return input;
}

void run(Program& program, size_t section, Array<uint8_t, 2> pool, const StepTuple<HostSlot>& step) {
    StepInput input = read_step<HostSlot>(step, pool.data(), pool.shape(0), pool.shape(1));
    std::vector<const Adapter*> adapters;
    for (nb::handle one : std::get<5>(step)) adapters.push_back(one.is_none() ? nullptr : nb::cast<Adapter*>(one));
    input.adapters = adapters;
    nb::gil_scoped_release unlocked;
    program.run(section, input);
}

void check_device_step(nb::handle limits, size_t blocks, size_t block_bytes, const StepTuple<DeviceSlot>& step) {
    require(nb::len(std::get<5>(step)) == 0, "only the CPU backend takes adapters");
    check_step(limits_of(limits), read_step<DeviceSlot>(step, nullptr, blocks, block_bytes));
}

// Returns a NumPy view of a buffer, which keeps the program alive.
auto view_of(Program& program, size_t buffer) {
    static float unused;  // Empty rows may have no memory, and the view needs an address.
    Rows rows = program.buffers.at(buffer).rows;
    return nb::ndarray<nb::numpy, float, nb::ndim<2>>(rows.data ? rows.data : &unused,
                                                      {size_t(rows.count), size_t(rows.width)}, nb::find(&program),
                                                      {rows.stride, 1});
}

}  // namespace
}  // namespace stoker

NB_MODULE(_kernels, module) {
    using namespace stoker;
    module.attr("STRIP_ROWS") = kStripRows;
    module.attr("BLOCK_TOKENS") = kKvBlockTokens;
    module.attr("SEGMENT_KEYS") = kSegmentKeys;
    module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
    module.attr("MAX_DRAFT_TOKENS") = kMaxDraftTokens;
    module.attr("MAX_WINDOWED_SPAN") = kMaxWindowedSpan;
    module.attr("LOGGED_TOKENS") = kLoggedTokens;
    module.attr("RANK_GROUP") = kRankGroup;

    module.def("supported_isas", [] {
        std::vector<std::string> names;
        for (auto kernels = supported_kernels(); *kernels; ++kernels) names.push_back((*kernels)->name);
        return names;
    });

    module.def("check_step", check_device_step, "limits"_a, "blocks"_a, "block_bytes"_a, "step"_a);
    module.def("prepare_sample", prepare_sample, "request"_a);

    nb::class_<Device>(module, "Device")
        .def("__init__", make_device, "isa"_a, "groups"_a)
        .def("set_active_threads", [](Device& device, int threads) {
            device.threads.set_active_threads(threads);
        }, "threads"_a)
        .def("trace", trace, "threads"_a, "function"_a)
        .def("encode", encode, "weights"_a, "importance"_a, "format"_a, "packed"_a.noconvert())
        .def("sample", stoker::sample, "requests"_a)
        .def("compile", [](Device& device, nb::handle graph, Array<const uint8_t, 1> weights,
                           const std::vector<size_t>& allocations) {
            auto program = std::make_unique<Program>(device.kernels, device.threads);
            compile(*program, graph, weights, allocations);
            return program.release();
        }, "graph"_a, "weights"_a.noconvert(), "allocations"_a, nb::rv_policy::take_ownership, nb::keep_alive<0, 1>());

    nb::class_<Adapter>(module, "Adapter");

    nb::class_<Program>(module, "CompiledGraph")
        .def("make_adapter", make_adapter, "terms"_a, nb::keep_alive<0, 1>())
        .def("run", run, "section"_a, "pool"_a.noconvert(), "step"_a)
        .def("read", view_of);
}
