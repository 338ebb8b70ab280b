#include "scheduler.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

// Saves the callee-saved registers and the stack pointer, and resumes another stack. swapcontext makes a system call,
// and would be 50 times slower.
extern "C" void switch_stack(void** from, void* to);
asm(R"(.text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax; jmp *%rax)");

namespace emulator {

Thread* thread;
int block[3];
void* shared_memory;
bool has_waited;

namespace {

enum class State { AtWarpBarrier, AtBlockBarrier, Ended };

struct Fiber : Thread {
    State state;
    void* stack_pointer;
    PendingCopy copies[kMaxPendingCopies];
    alignas(16) void* stack[16384];
};

Fiber fibers[1024];
Offers offers[32][2];
void* scheduler_stack;
const Call* running;
std::mt19937 generator(getenv("EMULATOR_SEED") ? atoi(getenv("EMULATOR_SEED")) : 0);

void stop(State state) {
    Fiber& fiber = *static_cast<Fiber*>(thread);
    fiber.state = state;
    switch_stack(&fiber.stack_pointer, scheduler_stack);
}

void start_thread() {
    running->run();
    if (thread->pending_count > 0) fail("a thread ended before its copies");
    stop(State::Ended);
}

// Runs a warp as far as it can go, so that a missing barrier shows. Returns whether it stopped at the block's barrier.
bool run_warp(Fiber* lanes) {
    while (true) {
        int counts[3] = {};
        unsigned first = generator(), stride = first >> 8 | 1;
        for (unsigned i = 0; i < 32; ++i) {
            Fiber& fiber = lanes[(first + i * stride) % 32];
            thread = &fiber;
            if (fiber.state != State::Ended) switch_stack(&scheduler_stack, fiber.stack_pointer);
            ++counts[int(fiber.state)];
        }
        if (counts[int(State::AtWarpBarrier)] == 0) return counts[int(State::AtBlockBarrier)] > 0;
        if (counts[int(State::AtWarpBarrier)] < 32) fail("only some lanes of a warp take part in an exchange");
    }
}

void run_block(int threads) {
    for (int i = 0; i < threads; ++i) {
        static_cast<Thread&>(fibers[i]) = {i, 0, 0, 0, fibers[i].copies};
        fibers[i].state = State::AtBlockBarrier;
        void** top = std::end(fibers[i].stack) - 2;
        *top = reinterpret_cast<void*>(start_thread);
        fibers[i].stack_pointer = top - 6;
    }
    int warps[32], count = threads / 32;
    std::iota(warps, warps + count, 0);
    for (int waiting = count; waiting > 0;) {
        std::shuffle(warps, warps + count, generator);
        waiting = 0;
        for (int i = 0; i < count; ++i) waiting += run_warp(fibers + 32 * warps[i]);
        if (waiting > 0 && waiting < count) fail("only some warps reach a barrier");
    }
}

}  // namespace

void run_kernel(const Call& call, const unsigned (&grid)[3], int threads, size_t shared_bytes) {
    running = &call;
    has_waited = false;
    std::vector<unsigned> order(grid[0] * grid[1] * grid[2]);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
    if (posix_memalign(&shared_memory, 128, shared_bytes)) fail("no memory");
    for (unsigned index : order) {
        block[0] = index % grid[0], block[1] = index / grid[0] % grid[1], block[2] = index / grid[0] / grid[1];
        memset(shared_memory, 0xff, shared_bytes);  // These bytes read as NaN.
        run_block(threads);
    }
    free(shared_memory);
    if (!has_waited) fail("a kernel could end before the previous one");
}

void block_barrier() { stop(State::AtBlockBarrier); }
void warp_barrier() { stop(State::AtWarpBarrier); }
Offers& next_offers() { return offers[thread->index / 32][thread->exchanges++ % 2]; }

void fail(const char* message) {
    fprintf(stderr, "CUDA emulator: %s, in block (%d, %d, %d)\n", message, block[0], block[1], block[2]);
    abort();
}

}  // namespace emulator
