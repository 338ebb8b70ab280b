// What the files of the Python bindings share. src/stoker/_kernels.pyi documents the module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "cpu/program.h"
#include "require.h"

namespace nb = nanobind;

namespace stoker {

template <class T, int Dimensions> using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

struct Device {
    const Kernels& kernels;
    ThreadPool threads;
};

Format format_named(const std::string& name);

// Returns the bytes of a packed matrix. Throws if the format cannot have that shape.
size_t packed_size(Format format, int64_t rows, int64_t columns);

StepLimits limits_of(nb::handle limits);

// Translates a Python `Graph` into an empty program, which then keeps `weights` alive.
void compile(Program& program, nb::handle graph, Array<const uint8_t, 1> weights,
             const std::vector<size_t>& allocations);

// Takes a mapping from targets to `LowRank`s of src/stoker/graph/operations.py, and keeps their arrays alive.
Adapter make_adapter(const Program& program, nb::dict terms);

nb::list sample(Device& device, const nb::tuple& requests);

nb::tuple prepare_sample(nb::handle request);

}  // namespace stoker
