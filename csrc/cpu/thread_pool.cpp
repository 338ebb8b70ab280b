#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "affinity.h"
#include "aligned.h"

namespace stoker {
namespace {

// Spinning must outlast the gap between two kernels, but end soon if a descheduled thread needs the core.
constexpr auto kSpinTime = std::chrono::microseconds(150);

void cpu_relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// A condition variable for predicates over atomics. A waiter spins for kSpinTime before it sleeps.
class alignas(64) SpinCondition {
public:
    // Returns once ready() is true, and calls on_spin_timeout() before it sleeps. If `paused`, it sleeps at once.
    template <class Ready, class OnSpinTimeout>
    void wait(const std::atomic<bool>& paused, Ready ready, OnSpinTimeout on_spin_timeout) {
        if (ready()) return;
        auto deadline = std::chrono::steady_clock::now() + kSpinTime;
        while (!paused.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < deadline) {
            for (int i = 0; i < 16; ++i) {
                if (ready()) return;
                cpu_relax();
            }
        }
        if (!paused) on_spin_timeout();
        std::unique_lock lock(mutex_);
        ++sleepers_;
        changed_.wait(lock, ready);
        --sleepers_;
    }

    void notify() {
        if (sleepers_ == 0) return;
        // A waiter holds the mutex from its last check until it sleeps, so taking it here prevents a lost wake-up.
        { std::lock_guard lock(mutex_); }
        changed_.notify_all();
    }

private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
};

// The task indices that are assigned to one thread. The owner takes from the front, and others steal from the back.
class alignas(64) TaskRange {
public:
    void assign(uint64_t begin, uint64_t end) { range_ = begin << 32 | end; }

    // Removes and returns one index, or returns -1 if the range is empty.
    int take(bool owner) {
        uint64_t range = range_;
        while (range >> 32 < uint32_t(range)) {
            if (range_.compare_exchange_weak(range, owner ? range + (1ull << 32) : range - 1)) {
                return owner ? int(range >> 32) : int(uint32_t(range)) - 1;
            }
        }
        return -1;
    }

    std::atomic<bool> owner_busy = false;  // true while the owner may be running a task

private:
    std::atomic<uint64_t> range_ = 0;  // `begin` in the high half, `end` in the low half
};

}  // namespace

// A "job" is one call of `run`. Thread 0 is its caller, and the other threads are the workers.
struct ThreadPool::State {
    explicit State(int threads) : ranges(threads) {}

    ~State() {
        stopping = true;
        job_started.notify();
        for (auto& worker : workers) worker.join();
    }

    // Runs the tasks of thread `self`, and then steals from the other threads.
    //
    // A job ends when its tasks are done, and does not wait for every worker to wake. So a descheduled worker delays
    // the job only if it has taken a task. `task` and `context` are read only after taking one: that job cannot have
    // ended, so they still belong to it.
    void run_tasks(size_t self) {
        int done = 0;
        ranges[self].owner_busy.store(true, std::memory_order_relaxed);
        for (size_t i = 0; i < ranges.size(); ++i) {
            while (true) {
                int index = ranges[(self + i) % ranges.size()].take(/*owner=*/i == 0);
                if (index < 0) break;
                task(context, index);
                ++done;
            }
        }
        ranges[self].owner_busy.store(false, std::memory_order_relaxed);
        if (done == 0) return;
        int left = unfinished_tasks -= done;
        if (left == 0 && self != 0) job_finished.notify();
    }

    void worker_loop(size_t self) {
        uint64_t last_job_id = 0;
        auto should_wake = [&] { return job_id != last_job_id || stopping; };
        auto donate_to_caller = [&] { donate_core(caller, int(ranges.size())); };
        while (true) {
            job_started.wait(paused, should_wake, donate_to_caller);
            if (stopping) return;
            leave_core(caller_core.load(std::memory_order_relaxed), int(ranges.size()));
            last_job_id = job_id;
            run_tasks(self);
        }
    }

    std::vector<TaskRange> ranges;  // one per thread
    std::vector<std::thread> workers;
    AlignedMemory scratch[kScratchAreas];
    SpinCondition job_started, job_finished;
    alignas(64) std::atomic<uint64_t> job_id = 0;
    std::atomic<pthread_t> caller;
    std::atomic<int> caller_core = -1;
    void (*task)(const void*, int) = nullptr;
    const void* context = nullptr;
    std::atomic<bool> paused = true;
    std::atomic<bool> stopping = false;
    alignas(64) std::atomic<int> unfinished_tasks = 0;
};

ThreadPool::ThreadPool(int threads) {
    auto state = std::make_unique<State>(threads < 1 ? 1 : threads);
    for (int i = 1; i < threads; ++i) state->workers.emplace_back(&State::worker_loop, state.get(), i);
    state_ = state.release();
}

ThreadPool::~ThreadPool() { delete state_; }

void ThreadPool::run(int count, void (*task)(const void*, int), const void* context) {
    State& state = *state_;
    uint64_t threads = state.ranges.size();
    if (count <= 1 || threads == 1) {
        for (int index = 0; index < count; ++index) task(context, index);
        return;
    }
    state.caller.store(pthread_self(), std::memory_order_relaxed);
    state.caller_core.store(current_core(), std::memory_order_relaxed);
    state.task = task;
    state.context = context;
    state.paused.store(false, std::memory_order_release);
    state.unfinished_tasks = count;
    // Assigning a range publishes the job, because a worker that is still stealing can take from it at once.
    auto first_task = [&](uint64_t thread) { return (count * thread + threads - 1) / threads; };
    for (uint64_t i = 0; i < threads; ++i) state.ranges[i].assign(first_task(i), first_task(i + 1));
    ++state.job_id;
    state.job_started.notify();
    state.run_tasks(0);

    auto all_done = [&] { return state.unfinished_tasks == 0; };
    auto donate_to_busy_worker = [&] {
        for (size_t i = 1; i < threads; ++i) {
            if (state.ranges[i].owner_busy && donate_core(state.workers[i - 1].native_handle(), int(threads))) return;
        }
    };
    state.job_finished.wait(state.paused, all_done, donate_to_busy_worker);
}

void ThreadPool::pause() { state_->paused = true; }

void* ThreadPool::scratch(size_t bytes, int area) { return state_->scratch[area].reserve(bytes); }

}  // namespace stoker
