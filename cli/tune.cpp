#include "cli/tune.h"

#include <algorithm>

#include "cli/measure.h"
#include "cli/progress.h"
#include "cli/report.h"

namespace nybl::cli {
namespace {

/// A Config must take less than this share of the default's time, or its lead may be noise.
constexpr double kClearWin = 0.98;

TunedShape sweep(Workload& workload, Settings settings, const ProgressBar& bar, std::size_t step) {
  const std::vector<Config> configs = workload.configs();
  const std::vector<Config> down_configs = workload.down_configs();
  const auto expectation = expectation_of(workload, settings);
  TunedShape result{.summary = workload.summary(),
                    .row = {.key = workload.tuning_key(settings.options), .config = {}},
                    .configs = configs.size()};
  const std::string name = describe(result.summary);
  const auto seconds_with = [&](const Config& config, const std::optional<Config>& down) {
    settings.options.config = config;
    settings.options.down_config = down;
    const Measurement measurement = measure(workload, settings, expectation);
    if (!measurement.is_wrong()) return measurement.seconds;
    throw WrongResult(name + ", " + to_string(down.value_or(config)) + ": " +
                      describe(*measurement.verdict));
  };
  double done = 0;
  const auto fastest = [&](const std::vector<Config>& all, const auto& seconds_of) {
    std::vector<double> seconds;
    for (const Config& config : all) {
      bar.show(step, done++ / static_cast<double>(configs.size() + down_configs.size()), name);
      seconds.push_back(seconds_of(config));
    }
    return all[std::ranges::min_element(seconds) - seconds.begin()];
  };
  // The least of many noisy times is too low, so a winner is timed again.
  const auto keep_if_better = [&](const Config& config, const std::optional<Config>& down) {
    const double seconds = seconds_with(config, down);
    if (seconds >= kClearWin * result.best_seconds) return;
    result.row.config = config;
    result.down_config = down;
    result.best_seconds = seconds;
  };

  // Down keeps the library's choice meanwhile, so that it does not sway that for the first product.
  const auto own_down = down_configs.empty() ? std::nullopt : std::optional(Config{});
  const Config first = fastest(configs, [&](const Config& c) { return seconds_with(c, own_down); });
  result.default_seconds = result.best_seconds = seconds_with({}, {});
  keep_if_better(first, own_down);
  if (own_down) {
    keep_if_better(first,
                   fastest(down_configs, [&](const Config& c) { return seconds_with(first, c); }));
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
    const TunedShape& tuned = results.back();
    std::vector rows{tuned.row};
    const Operation operation = tuned.row.key.operation;
    if (operation == Operation::swiglu || operation == Operation::moe) {
      rows.push_back({down_key(tuned.row.key), tuned.down_config.value_or(Config{})});
    }
    update_tuning(request.file, rows);
  }
  return results;
}

}  // namespace nybl::cli
