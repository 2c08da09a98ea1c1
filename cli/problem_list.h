#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace nybl::cli {

struct Extents {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// Reads "(M,N,K,1),(M,N,K,1),...". An error quotes the text with a caret under the fault.
std::vector<Extents> parse_problem_list(const std::string& text);

}  // namespace nybl::cli
