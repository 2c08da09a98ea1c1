#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace nybl::bench {

/// Does its work once, and returns the seconds that one call took.
using Contender = std::function<double()>;

/// Processor time is that of all threads, and leaves out what other programs take.
enum class Clock : std::uint8_t { wall, processor };

/// Times `call(0)` to `call(calls − 1)`, after one more call that wakes the threads.
Contender timed(int calls, std::function<void(int)> call, Clock clock = Clock::wall);

struct Race {
  double seconds = 0;  ///< The median.
  double ratio = 0;    ///< The median, over the rounds, of its time over the first contender's.
};

/// Contenders take turns, so that a drift in the machine's speed reaches all of them.
std::vector<Race> race(const std::vector<Contender>& contenders, int rounds);

}  // namespace nybl::bench
