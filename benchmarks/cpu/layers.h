// Expert layers like gpt-oss-20b's. Every result is checked against float64 before it is timed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "contender.h"
#include "support/matrix.h"

namespace nybl::bench {

inline constexpr std::int64_t kGptOssWidth = 2880;

/// Square matrices. Gate, up and down have the same values, each in memory of its own.
struct Experts {
  Experts(const support::Format& format, std::int64_t width);

  std::int64_t width;
  support::Matrix plain;
  support::Matrix bias;
  std::vector<support::Matrix> packed;
};

/// `route`, then `moe` at default precision.
Contender expert_layer(const Experts& experts, std::int64_t tokens, Clock clock);

struct ExpertLayer {
  Contender layer;     ///< `route`, then `moe`.
  Contender products;  ///< Each expert's two products alone, as calls of `gemm`.
  double weight_bytes = 0;
  double ops = 0;
  std::string tier;
};

/// One layer of gpt-oss-20b, at fast precision.
ExpertLayer gpt_oss_layer(std::int64_t tokens);

}  // namespace nybl::bench
