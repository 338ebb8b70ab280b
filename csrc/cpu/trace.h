// The times of a step's tasks, from which benchmarks/parallel.py models a machine with more cores.
#pragma once

#include <chrono>
#include <tuple>
#include <vector>

namespace stoker {

struct Trace {
    int threads;  // Kernels cut their jobs for this many.
    std::vector<std::tuple<const char*, double>> events = {};  // each with the seconds since the start
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
};

inline void record(Trace* trace, const char* event) {
    if (!trace) return;
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - trace->start;
    trace->events.emplace_back(event, elapsed.count());
}

}  // namespace stoker
