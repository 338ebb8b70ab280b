// Prints this machine's int8 peak in operations per second and its read bandwidth in bytes per second,
// for the number of threads in the first argument. Compile it for the instruction set to be measured.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "../csrc/cpu/vec/vec.h"

using namespace stoker;

volatile int32_t sink;

template <class Work> void run_threads(int threads, Work work) {
    std::vector<std::thread> running;
    for (int i = 0; i < threads; ++i) running.emplace_back(work, i);
    for (auto& thread : running) thread.join();
}

template <class Work> double best_rate(int threads, double amount, Work work) {
    double best = 0;
    for (int repeat = 0; repeat < 4; ++repeat) {
        auto start = std::chrono::steady_clock::now();
        run_threads(threads, work);
        best = std::max(best, amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
}

// Two dot products a cycle, each with a latency of up to five, need ten independent chains. The rounds take long
// enough that starting the threads does not count.
constexpr int kChains = 12, kRounds = 40'000'000;

void multiply(int) {
    Ints sums[kChains], codes = splat(sink);
    UNROLL for (Ints& sum : sums) sum = splat(sink);
    for (int round = 0; round < kRounds; ++round) {
        // On AVX2 the peak uses the three-instruction dot product, which saturates on full-range bytes.
        UNROLL for (Ints& sum : sums) sum = dot<7>(sum, codes, kSignedDot ? sum : codes);
    }
    UNROLL for (Ints& sum : sums) sink = sum[0];
}

// Some processors fetch more with several streams than with one, or when software prefetches `Ahead` bytes ahead.
template <int Streams, int Ahead = 0> void read_all(const char* data, size_t size) {
    Ints total{};
    size_t stream = size / Streams / 64 * 64;
    for (size_t at = 0; at < stream; at += 64) {
        UNROLL for (int i = 0; i < Streams; ++i) {
            if constexpr (Ahead > 0) __builtin_prefetch(data + i * stream + at + Ahead);
            total ^= read<Ints>(data + i * stream + at);
        }
    }
    sink = reduce_add(total)[0];
}

int main(int, char** arguments) {
    int threads = atoi(arguments[1]);
    size_t size = size_t(1) << 30, share = size / threads;
    char* data = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
#ifdef MADV_HUGEPAGE
    madvise(data, size, MADV_HUGEPAGE);
#endif
    // Each thread writes its own share first, which spreads the pages over the NUMA nodes.
    run_threads(threads, [&](int i) { memset(data + i * share, 1, share); });
    double bandwidth = 0;
    for (auto reader : {read_all<1>, read_all<3>, read_all<6>, read_all<12>, read_all<1, 4096>, read_all<3, 2048>}) {
        bandwidth = std::max(bandwidth, best_rate(threads, size, [&](int i) { reader(data + i * share, share); }));
    }
    printf("%.0f %.0f\n", best_rate(threads, 8.0 * kLanes * kChains * kRounds * threads, multiply), bandwidth);
}
