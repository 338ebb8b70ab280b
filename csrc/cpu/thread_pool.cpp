#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "aligned.h"
#include "affinity.h"

namespace stoker {
namespace {

// Long enough to bridge the gap between two kernels, short enough to give way to a thread that lost its core.
constexpr auto kSpinTime = std::chrono::microseconds(150);

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Where threads wait for a condition on atomics: they spin briefly, then sleep.
class alignas(64) Gate {
public:
    template <class Ready, class Stuck> void wait(const std::atomic<bool>& resting, Ready ready, Stuck stuck) {
        if (ready()) return;
        auto deadline = std::chrono::steady_clock::now() + kSpinTime;
        while (!resting.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < deadline) {
            for (int i = 0; i < 16; ++i) {
                if (ready()) return;
                relax();
            }
        }
        if (!resting) stuck();
        std::unique_lock lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, ready);
        --sleepers_;
    }

    void notify() {
        if (sleepers_ == 0) return;
        { std::lock_guard lock(mutex_); }
        changed_.notify_all();
    }

private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
};

// One thread's share of the tasks. The owner takes from the front; threads that have run out take from the back.
class alignas(64) Share {
public:
    void assign(uint64_t begin, uint64_t end) { range_ = begin << 32 | end; }

    int take(bool owner) {
        uint64_t range = range_;
        while (range >> 32 < uint32_t(range)) {
            if (range_.compare_exchange_weak(range, owner ? range + (1ull << 32) : range - 1)) {
                return owner ? int(range >> 32) : int(uint32_t(range)) - 1;
            }
        }
        return -1;
    }

    std::atomic<bool> working = false;  // its owner may hold a task

private:
    std::atomic<uint64_t> range_ = 0;
};

}  // namespace

struct Workers::State {
    explicit State(int threads) : shares(threads) {}

    ~State() {
        stopping = true;
        started.notify();
        for (auto& thread : threads) thread.join();
    }

    // A job ends when its tasks are done, not when every thread has seen it, so a thread without a core delays
    // nobody unless it holds a task. Holding one also means that `task` and `context` belong to its job.
    void work(size_t self) {
        int done = 0;
        shares[self].working.store(true, std::memory_order_relaxed);
        for (size_t i = 0; i < shares.size(); ++i) {
            for (int index; (index = shares[(self + i) % shares.size()].take(i == 0)) >= 0; ++done) {
                task(context, index);
            }
        }
        shares[self].working.store(false, std::memory_order_relaxed);
        if (done > 0 && (remaining -= done) == 0 && self != 0) finished.notify();
    }

    void serve(size_t self) {
        for (uint64_t seen = 0;;) {
            started.wait(resting, [&] { return job != seen || stopping; }, [&] { rescue(caller, int(shares.size())); });
            if (stopping) return;
            leave_core(caller_core.load(std::memory_order_relaxed), int(shares.size()));
            seen = job;
            work(self);
        }
    }

    std::vector<Share> shares;
    std::vector<std::thread> threads;
    AlignedMemory scratch;
    Gate started, finished;
    alignas(64) std::atomic<uint64_t> job = 0;
    std::atomic<pthread_t> caller;
    std::atomic<int> caller_core = -1;
    void (*task)(const void*, int) = nullptr;
    const void* context = nullptr;
    std::atomic<bool> resting = true, stopping = false;
    alignas(64) std::atomic<int> remaining = 0;
};

Workers::Workers(int threads) {
    auto state = std::make_unique<State>(threads < 1 ? 1 : threads);
    for (int i = 1; i < threads; ++i) state->threads.emplace_back(&State::serve, state.get(), i);
    state_ = state.release();
}

Workers::~Workers() { delete state_; }

void Workers::run(int count, void (*task)(const void*, int), const void* context) {
    State& state = *state_;
    uint64_t threads = state.shares.size();
    if (count <= 1 || threads == 1) {
        for (int index = 0; index < count; ++index) task(context, index);
        return;
    }
    state.caller.store(pthread_self(), std::memory_order_relaxed);
    state.caller_core.store(current_core(), std::memory_order_relaxed);
    state.task = task;
    state.context = context;
    state.resting.store(false, std::memory_order_release);
    state.remaining = count;
    auto boundary = [&](uint64_t thread) { return (count * thread + threads - 1) / threads; };
    for (uint64_t i = 0; i < threads; ++i) state.shares[i].assign(boundary(i), boundary(i + 1));
    ++state.job;
    state.started.notify();
    state.work(0);
    state.finished.wait(state.resting, [&] { return state.remaining == 0; }, [&] {
        for (size_t i = 1; i < threads; ++i) {
            if (state.shares[i].working && rescue(state.threads[i - 1].native_handle(), int(threads))) return;
        }
    });
}

void Workers::rest() { state_->resting = true; }

void* Workers::scratch(size_t bytes) { return state_->scratch.reserve(bytes); }

}  // namespace stoker
