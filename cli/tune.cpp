#include "cli/tune.h"

#include "cli/measure.h"
#include "cli/progress.h"
#include "cli/report.h"

namespace nybl::cli {
namespace {

/// A Config must take less than this share of the default's time, or its lead may be noise.
constexpr double kClearWin = 0.98;

TunedShape sweep(Workload& workload, Settings settings, const ProgressBar& bar, std::size_t step) {
  const std::vector<Config> configs = workload.configs();
  const auto expectation = expectation_of(workload, settings);
  TunedShape result{.summary = workload.summary(),
                    .row = {.key = workload.tuning_key(settings.options), .config = {}},
                    .configs = configs.size()};
  const std::string name = describe(result.summary);
  const auto seconds_with = [&](const Config& config) {
    settings.options.config = config;
    const Measurement measurement = measure(workload, settings, expectation);
    if (!measurement.is_wrong()) return measurement.seconds;
    throw WrongResult(name + ", " + to_string(config) + ": " + describe(*measurement.verdict));
  };

  Config best;
  double best_seconds = 0;
  for (std::size_t i = 0; i < configs.size(); ++i) {
    bar.show(step, static_cast<double>(i) / configs.size(), name);
    const double seconds = seconds_with(configs[i]);
    if (i == 0 || seconds < best_seconds) {
      best = configs[i];
      best_seconds = seconds;
    }
  }
  // The least of many noisy times is too low, so the winner is timed again, beside the default.
  result.default_seconds = result.best_seconds = seconds_with({});
  best_seconds = seconds_with(best);
  if (best_seconds < kClearWin * result.default_seconds) {
    result.row.config = best;
    result.best_seconds = best_seconds;
  }
  return result;
}

}  // namespace

std::vector<TunedShape> tune(const Tune& request, const Settings& settings) {
  update_tuning(request.file, {});  // A damaged file is reported before any time is spent.
  clear_tuning();                   // The default must be the back end's own choice.
  const ProgressBar bar(request.shapes.size());
  std::vector<TunedShape> results;
  for (const Request& shape : request.shapes) {
    results.push_back(sweep(*make_workload(shape, settings), settings, bar, results.size()));
    update_tuning(request.file, {&results.back().row, 1});
  }
  return results;
}

}  // namespace nybl::cli
