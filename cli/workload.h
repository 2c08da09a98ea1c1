#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/check.h"
#include "cli/request.h"
#include "nybl/explain.h"
#include "nybl/tuning.h"

namespace nybl::cli {

struct Summary {
  std::string operation;
  std::vector<std::pair<std::string, std::int64_t>> sizes;
  std::optional<ActivationKind> activation{};  ///< Of a layer.
  bool gated = false;
  Types types{};
  bool packed = false;
  double flops = 0;
  double activation_bytes = 0;  ///< Of `x` and the output.
  double weight_bytes = 0;      ///< Those that one call reads.
  double stored_bytes = 0;      ///< Of all the weights.
};

/// One operation with random operands on a device.
class Workload {
 public:
  virtual ~Workload() = default;

  virtual Summary summary() const = 0;
  virtual std::vector<Config> configs() = 0;
  /// Those of a layer's second product alone.
  virtual std::vector<Config> down_configs() { return {}; }
  virtual std::size_t workspace_size(const Options& options) = 0;
  virtual std::vector<Step> explain(const Options& options) = 0;
  virtual TuningKey tuning_key(const Options& options) = 0;
  /// One call on that copy of the weights. Running it allocates nothing, so it can be captured.
  virtual support::Work call(int copy, const Context& context, const Options& options) = 0;
  /// Puts the outputs in the state that `expect` assumes before a call.
  virtual void reset() = 0;
  virtual Expectation expect(Precision precision) = 0;
};

std::unique_ptr<Workload> make_workload(const GemmRequest& request, const Settings& settings);
std::unique_ptr<Workload> make_workload(const ListRequest& request, const Settings& settings);
std::unique_ptr<Workload> make_workload(const FeedForwardRequest& request,
                                        const Settings& settings);

}  // namespace nybl::cli
