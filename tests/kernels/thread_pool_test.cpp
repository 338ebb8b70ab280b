// Drives the thread pool through sleeping, waking, work stealing and shutdown. .ci/sanitize builds and runs it.
//
// Tasks write to plain, non-atomic memory, so that ThreadSanitizer reports any ordering that the pool fails to provide.
// A lost wake-up or a task that is never stolen makes the program hang, which the script's timeout catches.
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <set>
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

// Each job has its own width, so that workers who are late for one job meet another with other shares.
void test_jobs_of_changing_size_and_limit(int threads) {
    ThreadPool pool(threads);
    for (int job = 0; job < 3000; ++job) {
        if (job % 7 == 0) pool.set_active_threads(1 + job % threads);
        if (job % 100 == 0) pool.pause();
        std::vector<int> runs(job * 5 % (2 * threads + 1));
        pool.run(int(runs.size()), [&](int task) { ++runs[task]; });
        require(runs == std::vector<int>(runs.size(), 1), "a task was lost or ran twice");
    }
}

void test_a_limit_leaves_out_the_last_threads(int threads) {
    ThreadPool pool(threads);
    pool.set_active_threads(2);
    std::vector<std::thread::id> ran_on(100);
    pool.run(100, [&](int task) {
        ran_on[task] = std::this_thread::get_id();
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    });
    require(pool.size() == 2 && std::set(ran_on.begin(), ran_on.end()).size() <= 2, "too many threads ran tasks");
    pool.set_active_threads(threads);
    run_on_every_thread(pool, threads, [] {});
}

// The second group is confined to one CPU. The threads advance in lockstep, so that none has time to steal.
void test_a_group_keeps_its_cpus_and_its_strips() {
    constexpr int kThreads = 4, kPasses = 3, kStrips = 8;
    int cpu = sched_getcpu();
    ThreadGroup groups[] = {{1, nullptr, 0}, {kThreads - 1, &cpu, 1}};
    ThreadPool pool(groups, 2);
    auto caller = std::this_thread::get_id();
    std::atomic<int> started = 0;
    std::vector<int> runs(kPasses * kStrips);
    pool.run(kPasses, kStrips, [&](int pass, int strip) {
        wait_for(started, (started.fetch_add(1, std::memory_order_relaxed) / kThreads + 1) * kThreads);
        bool in_first_group = std::this_thread::get_id() == caller;
        require(in_first_group == (strip < kStrips / kThreads), "a strip ran in the wrong group");
        require(in_first_group || sched_getcpu() == cpu, "a thread left its group's CPUs");
        ++runs[pass * kStrips + strip];
    });
    require(runs == std::vector<int>(runs.size(), 1), "a task was lost or ran twice");
}

void test_uneven_groups_run_every_strip_once() {
    int cpu = sched_getcpu();
    ThreadGroup groups[] = {{2, &cpu, 1}, {1, nullptr, 0}, {4, nullptr, 0}};
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    {
        ThreadPool pool(groups, 3);
        for (int job = 0; job < 1000; ++job) {
            int passes = job % 4, strips = job % 23;
            pool.set_active_threads(1 + job % 7);
            std::vector<int> runs(passes * strips);
            pool.run(passes, strips, [&](int pass, int strip) { ++runs[pass * strips + strip]; });
            pool.pause();
            require(runs == std::vector<int>(runs.size(), 1), "a task was lost or ran twice");
        }
    }
    sched_getaffinity(0, sizeof after, &after);
    require(CPU_EQUAL(&before, &after), "the caller stayed confined");
}

}  // namespace

int main() {
    // Threads are migrated only if each could have a core of its own, so the counts span both cases.
    // With 23, the tree in which they wake each other has three levels.
    for (int threads : {1, 2, 3, 8, 23}) {
        test_each_task_runs_once_and_sees_the_previous_job(threads);
        test_sleeping_workers_wake(threads);
        test_a_sleeping_caller_wakes(threads);
        if (threads > 1) test_tasks_are_stolen(threads);
        test_shutdown(threads);
        test_the_caller_may_change(threads);
        test_jobs_of_changing_size_and_limit(threads);
    }
    test_a_limit_leaves_out_the_last_threads(8);
    test_a_group_keeps_its_cpus_and_its_strips();
    test_uneven_groups_run_every_strip_once();
    std::puts("The thread pool's tests passed.");
}
