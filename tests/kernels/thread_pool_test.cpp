// Drives the thread pool through sleeping, waking, work stealing and shutdown. .ci/sanitize builds and runs it.
//
// Tasks write to plain, non-atomic memory, so that ThreadSanitizer reports any ordering that the pool fails to provide.
// A lost wake-up or a task that is never stolen makes the program hang, which the script's timeout catches.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "cpu/thread_pool.h"
#include "require.h"

using namespace stoker;

namespace {

// Waits much longer than the pool spins, so that its idle threads fall asleep.
void outlast_spinning() { std::this_thread::sleep_for(std::chrono::milliseconds(3)); }

void wait_for(const std::atomic<int>& counter, int value) {
    while (counter.load(std::memory_order_relaxed) < value) std::this_thread::yield();
}

// Runs one task on each thread: no task goes on to `body` until all have started.
template <class Body> void run_on_every_thread(ThreadPool& pool, int threads, Body body) {
    std::atomic<int> started = 0;
    std::vector<int> finished(threads);
    pool.run(threads, [&](int task) {
        started.fetch_add(1, std::memory_order_relaxed);
        wait_for(started, threads);
        body();
        finished[task] = 1;
    });
    require(finished == std::vector<int>(threads, 1), "run returned before its tasks were done");
}

void test_each_task_runs_once_and_sees_the_previous_job(int threads) {
    ThreadPool pool(threads);
    for (int count : {0, 1, 2, threads, threads + 1, 100}) {
        std::vector<int> runs(count);
        constexpr int kJobs = 300;
        // Rotating the indices hands each element to another thread in the next job.
        for (int job = 0; job < kJobs; ++job) pool.run(count, [&](int task) { ++runs[(task + job) % count]; });
        require(runs == std::vector<int>(count, kJobs), "a task was lost or ran twice");
    }
}

void test_sleeping_workers_wake(int threads) {
    ThreadPool pool(threads);
    for (int round = 0; round < 40; ++round) {
        run_on_every_thread(pool, threads, [] {});
        if (round & 1) pool.pause();
        if (round & 2) outlast_spinning();  // Otherwise the next job races with the workers as they fall asleep.
    }
}

void test_a_sleeping_caller_wakes(int threads) {
    ThreadPool pool(threads);
    auto caller = std::this_thread::get_id();
    for (int round = 0; round < 10; ++round) {
        run_on_every_thread(pool, threads, [&] {
            if (std::this_thread::get_id() != caller) outlast_spinning();
        });
    }
}

// One task blocks its thread until all the others are done, so the rest of that thread's range has to be stolen.
void test_tasks_are_stolen(int threads) {
    constexpr int kTasksPerThread = 8;
    ThreadPool pool(threads);
    int count = threads * kTasksPerThread;
    for (int blocking = 0; blocking < count; blocking += kTasksPerThread) {
        std::atomic<int> done = 0;
        std::vector<int> runs(count);
        pool.run(count, [&](int task) {
            if (task == blocking) wait_for(done, count - 1);
            ++runs[task];
            done.fetch_add(1, std::memory_order_relaxed);
        });
        require(runs == std::vector<int>(count, 1), "a task was lost or ran twice");
    }
}

// Destroys pools whose workers are starting, spinning, falling asleep and asleep.
void test_shutdown(int threads) {
    for (int round = 0; round < 32; ++round) {
        ThreadPool pool(threads);
        if (round & 1) run_on_every_thread(pool, threads, [] {});
        if (round & 2) pool.pause();
        if (round & 4) outlast_spinning();
    }
}

// Different threads may call `run`, one at a time.
void test_the_caller_may_change(int threads) {
    ThreadPool pool(threads);
    auto use_pool = [&] {
        run_on_every_thread(pool, threads, [] {});
        pool.pause();
    };
    for (int round = 0; round < 10; ++round) {
        std::thread(use_pool).join();
        use_pool();
    }
}

}  // namespace

int main() {
    // Threads are migrated only if each could have a core of its own, so the counts span both cases.
    for (int threads : {1, 2, 3, 8}) {
        test_each_task_runs_once_and_sees_the_previous_job(threads);
        test_sleeping_workers_wake(threads);
        test_a_sleeping_caller_wakes(threads);
        if (threads > 1) test_tasks_are_stolen(threads);
        test_shutdown(threads);
        test_the_caller_may_change(threads);
    }
    std::puts("The thread pool's tests passed.");
}
