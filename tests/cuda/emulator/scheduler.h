// Runs a kernel's threads on one CPU thread, each on a stack of its own, in an order that is shuffled at every barrier.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace emulator {

// A kernel with its arguments.
struct Call {
    virtual void run() const = 0;
    virtual ~Call() = default;
};

struct PendingCopy {
    void* to;
    int size, group;
    char bytes[16];
};

struct Thread {
    int index;
    int exchanges;  // Its parity chooses the warp's buffer, so that one barrier per exchange is enough.
    int committed_groups, pending_count;
    PendingCopy* pending;
};

constexpr int kMaxPendingCopies = 1024;
using Offers = uint32_t[32][6];  // what each lane of a warp gives to an exchange

extern Thread* thread;
extern int block[3];
extern void* shared_memory;
extern bool has_waited;  // whether any thread has waited for the previous kernel

void run_kernel(const Call& call, const unsigned (&grid)[3], int threads, size_t shared_bytes);
void block_barrier();
void warp_barrier();
Offers& next_offers();
[[noreturn]] void fail(const char* message);

}  // namespace emulator
