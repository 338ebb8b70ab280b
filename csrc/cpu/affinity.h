// Decides which cores the pool's threads run on. This works only on Linux, and does nothing where the system refuses.
//
// On a busy machine, the scheduler may deschedule one thread for milliseconds while the others wait for its task. It
// may also put two threads on one core, where one spins while the other cannot run. To move a thread, these functions
// narrow its affinity mask and then restore it at once. Only `confine` has a lasting effect.
#pragma once

#include <pthread.h>

#include <span>

#if defined(__linux__)
#include <sched.h>
#include <time.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#endif

namespace stoker {

#if defined(__linux__)

inline int current_core() { return sched_getcpu(); }

// Returns whether the thread's CPU clock advances within 5 microseconds, or true if the clock cannot be read.
inline bool is_running(pthread_t thread) {
    clockid_t clock;
    timespec before, after;
    if (pthread_getcpuclockid(thread, &clock) != 0 || clock_gettime(clock, &before) != 0) return true;
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(5);
    while (std::chrono::steady_clock::now() < deadline) {}
    return clock_gettime(clock, &after) != 0 || after.tv_nsec != before.tv_nsec;
}

// Restricts a thread to these CPUs, unless there are none.
inline void confine(pthread_t thread, std::span<const int> cpus) {
    cpu_set_t wanted;
    CPU_ZERO(&wanted);
    for (int cpu : cpus) CPU_SET(cpu, &wanted);
    if (!cpus.empty()) pthread_setaffinity_np(thread, sizeof wanted, &wanted);
}

// Two migrations at once could take a narrowed mask for the one to restore.
inline std::mutex migrating;

// Moves the calling thread to one of these CPUs, unless there are none.
inline void move_to(std::span<const int> cpus) {
    if (cpus.empty() || std::ranges::count(cpus, current_core())) return;
    std::unique_lock lock(migrating, std::try_to_lock);
    cpu_set_t allowed;
    if (!lock || pthread_getaffinity_np(pthread_self(), sizeof allowed, &allowed) != 0) return;
    confine(pthread_self(), cpus);
    pthread_setaffinity_np(pthread_self(), sizeof allowed, &allowed);
}

// Moves `thread` onto the calling thread's core if `onto` is set, and otherwise off it. Does nothing if its affinity
// mask has fewer than `threads` cores, or if another migration is under way. Returns whether it moved it.
inline bool migrate(pthread_t thread, bool onto, int threads) {
    std::unique_lock lock(migrating, std::try_to_lock);
    cpu_set_t allowed, wanted;
    int core = current_core();
    if (!lock || core < 0 || core >= CPU_SETSIZE) return false;
    if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return false;
    if (!CPU_ISSET(core, &allowed) || CPU_COUNT(&allowed) < threads) return false;
    CPU_ZERO(&wanted);
    CPU_SET(core, &wanted);
    if (!onto) CPU_XOR(&wanted, &wanted, &allowed);
    pthread_setaffinity_np(thread, sizeof wanted, &wanted);
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
    return true;
}

// For a caller that is about to sleep: if `thread` is not running, moves it to the caller's core and returns true.
inline bool donate_core(pthread_t thread, int threads) {
    return !is_running(thread) && migrate(thread, /*onto=*/true, threads);
}

// Moves the calling thread to another core if it is running on `core`.
inline void leave_core(int core, int threads) {
    if (current_core() == core) migrate(pthread_self(), /*onto=*/false, threads);
}

#else

inline int current_core() { return -1; }
inline void confine(pthread_t, std::span<const int>) {}
inline void move_to(std::span<const int>) {}
inline bool donate_core(pthread_t, int) { return false; }
inline void leave_core(int, int) {}

#endif

}  // namespace stoker
