// Prints what the thread pool adds to a job on two threads, in seconds: if the worker is spinning, and if it is asleep.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "cpu/thread_pool.h"

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Each task is long enough for the worker to take its own. Jobs in which it had no core to do so are left out.
static double median_cost(stoker::ThreadPool& pool, std::chrono::microseconds task_time, bool asleep, size_t jobs) {
    std::vector<double> costs;
    while (costs.size() < jobs) {
        if (asleep) pool.pause(), std::this_thread::sleep_for(300us);
        auto start = Clock::now();
        pool.run(2, [&](int) {
            for (auto end = Clock::now() + task_time; Clock::now() < end;) {}
        });
        auto cost = Clock::now() - start - task_time;
        if (cost < task_time) costs.push_back(std::chrono::duration<double>(cost).count());
    }
    std::ranges::sort(costs);
    return costs[jobs / 2];
}

int main() {
    stoker::ThreadPool pool(2);
    double spinning = median_cost(pool, 5us, false, 2000);
    std::printf("%g %g\n", spinning, median_cost(pool, 500us, true, 30));
}
