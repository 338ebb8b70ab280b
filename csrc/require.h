#pragma once

#include <stdexcept>

namespace stoker {

// Throws std::invalid_argument, which Python sees as ValueError, unless `condition` holds.
inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

}  // namespace stoker
