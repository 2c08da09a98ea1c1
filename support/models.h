// The feed-forward layers of known models.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "nybl/feed_forward.h"
#include "support/format.h"

namespace nybl::support {

/// A feed-forward layer. It is dense if it has no experts.
struct Model {
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
  Format weights = DType::bf16;
  bool gated = true;
  bool biases = false;
  Activation activation{};
  Routing routing{};
};

const std::map<std::string, Model>& models();
const std::map<std::string, Activation>& activations_by_name();

}  // namespace nybl::support
