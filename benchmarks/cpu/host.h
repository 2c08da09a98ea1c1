// What this host can do at best, on all threads. Its speed drifts, so each limit is a contender.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "contender.h"

namespace nybl::bench {

/// So many bytes that no cache holds them.
std::int64_t cold_bytes();

struct Limit {
  std::string name;
  double amount = 0;  ///< The bytes or operations of one call.
  Contender contender;
};

Limit memory_limit();

/// For a tier that `explain` names, if the processor has instructions for it.
std::optional<Limit> arithmetic_limit(const std::string& tier);

}  // namespace nybl::bench
