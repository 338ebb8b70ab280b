// Beside a busy process, the system lets one thread lose its core for milliseconds while the others wait for its task,
// or puts two of them on one core, where each spins while the other cannot run. So they move each other.
// A thread's affinity always ends as it was.
#pragma once

#include <pthread.h>

#if defined(__linux__)
#include <sched.h>
#include <time.h>

#include <chrono>
#include <mutex>
#endif

namespace stoker {

#if defined(__linux__)

inline int current_core() { return sched_getcpu(); }

inline bool is_running(pthread_t thread) {
    clockid_t clock;
    timespec before, after;
    if (pthread_getcpuclockid(thread, &clock) != 0 || clock_gettime(clock, &before) != 0) return true;
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(5);
    while (std::chrono::steady_clock::now() < deadline) {}
    return clock_gettime(clock, &after) != 0 || after.tv_nsec != before.tv_nsec;
}

// Moves a thread onto the calling thread's core, or else off it, provided that each of `threads` could have a core.
inline void move(pthread_t thread, bool onto, int threads) {
    static std::mutex moving;
    std::unique_lock lock(moving, std::try_to_lock);
    cpu_set_t allowed, wanted;
    int core = current_core();
    if (!lock || core < 0 || core >= CPU_SETSIZE) return;
    if (pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0) return;
    if (!CPU_ISSET(core, &allowed) || CPU_COUNT(&allowed) < threads) return;
    CPU_ZERO(&wanted);
    CPU_SET(core, &wanted);
    if (!onto) CPU_XOR(&wanted, &wanted, &allowed);
    pthread_setaffinity_np(thread, sizeof wanted, &wanted);
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}

// If `thread` has no core, it gets that of the caller, who is about to sleep.
inline bool rescue(pthread_t thread, int threads) {
    if (is_running(thread)) return false;
    move(thread, true, threads);
    return true;
}

inline void leave_core(int core, int threads) {
    if (current_core() == core) move(pthread_self(), false, threads);
}

#else

inline int current_core() { return -1; }
inline bool rescue(pthread_t, int) { return false; }
inline void leave_core(int, int) {}

#endif

}  // namespace stoker
