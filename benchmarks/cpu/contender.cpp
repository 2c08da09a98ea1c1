#include "contender.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <utility>

namespace nybl::bench {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double now(Clock clock) {
  if (clock == Clock::processor) return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Contender timed(int calls, std::function<void(int)> call, Clock clock) {
  return [calls, clock, call = std::move(call)] {
    call(calls - 1);
    const double start = now(clock);
    for (int i = 0; i < calls; ++i) call(i);
    return (now(clock) - start) / calls;
  };
}

std::vector<Race> race(const std::vector<Contender>& contenders, int rounds) {
  std::vector<std::vector<double>> seconds(contenders.size());
  std::vector<std::vector<double>> ratios(contenders.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      seconds[i].push_back(contenders[i]());
      ratios[i].push_back(seconds[i].back() / seconds[0].back());
    }
  }
  std::vector<Race> results;
  for (std::size_t i = 0; i < contenders.size(); ++i) {
    results.push_back({median(seconds[i]), median(ratios[i])});
  }
  return results;
}

}  // namespace nybl::bench
