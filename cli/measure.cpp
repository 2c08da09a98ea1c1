#include "cli/measure.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace nybl::cli {
namespace {

using support::Work;

/// Read between two uses of the same weights, this is more than any last-level cache keeps.
constexpr double kColdBytes = 200e6;
constexpr double kMaxStoredBytes = 8e9;
constexpr int kMaxCallsPerGraph = 64;
constexpr int kMinCallsPerGraph = 8;

int count_weight_copies(const Summary& summary, const Settings& settings) {
  if (!settings.cold || summary.weight_bytes == 0) return 1;
  const bool on_cpu = settings.device.type == DeviceType::cpu;
  const double usable = on_cpu ? settings.warmup + settings.iterations : kMaxCallsPerGraph;
  const double wanted = std::ceil(kColdBytes / summary.weight_bytes);
  const double affordable = std::max(kMaxStoredBytes / summary.stored_bytes, 1.0);
  return static_cast<int>(std::min({wanted, usable, affordable}));
}

/// The median time of `steps`, which take turns.
double median_seconds(const std::vector<Work>& steps, const support::DeviceStream& stream,
                      const Settings& settings) {
  std::vector<double> times;
  for (int i = 0; i < settings.warmup + settings.iterations; ++i) {
    const double seconds = stream.seconds(steps[i % steps.size()]);
    if (i >= settings.warmup) times.push_back(seconds);
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

double seconds_per_call(const std::vector<Work>& calls, const support::DeviceStream& stream,
                        const Settings& settings) {
  if (settings.device.type == DeviceType::cpu) return median_seconds(calls, stream, settings);
  const std::size_t rounds = (kMinCallsPerGraph + calls.size() - 1) / calls.size();
  const std::size_t count = rounds * calls.size();
  const Work graph = stream.capture([&] {
    for (std::size_t i = 0; i < count; ++i) calls[i % calls.size()]();
  });
  return median_seconds({graph}, stream, settings) / static_cast<double>(count);
}

}  // namespace

std::unique_ptr<Workload> make_workload(const Request& request, const Settings& settings) {
  return std::visit([&](const auto& kind) { return make_workload(kind, settings); }, request);
}

std::optional<Expectation> expectation_of(Workload& workload, const Settings& settings) {
  if (!settings.check) return std::nullopt;
  return workload.expect(settings.options.precision);
}

Measurement measure(Workload& workload, const Settings& settings,
                    const std::optional<Expectation>& expectation) {
  Measurement result{.workspace_bytes = workload.workspace_size(settings.options)};
  const support::DeviceStream stream(settings.device);
  const support::DeviceMemory workspace(settings.device, result.workspace_bytes);
  const Context context{stream.get(), workspace.buffer()};

  std::vector<Work> calls{workload.call(0, context, settings.options)};
  workspace.fill(kPoison);
  workload.reset();
  calls.front()();
  stream.synchronize();
  if (expectation) result.verdict = judge(*expectation);
  if (result.is_wrong() || settings.iterations == 0) return result;

  result.weight_copies = count_weight_copies(workload.summary(), settings);
  for (int copy = 1; copy < result.weight_copies; ++copy) {
    calls.push_back(workload.call(copy, context, settings.options));
  }
  result.seconds = seconds_per_call(calls, stream, settings);
  return result;
}

}  // namespace nybl::cli
