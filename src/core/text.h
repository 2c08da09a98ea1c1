// How values are spelt in messages and files.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "formats/table.h"
#include "nybl/options.h"
#include "nybl/tensor.h"
#include "nybl/tuning.h"

namespace nybl::core {

std::string text(DType dtype);
std::string text(const Scaling& scaling);
std::string text(Format format);
std::string text(Device device);
std::string text(Cluster cluster);
std::string text(Operation operation);
std::string text(Precision precision);
std::string text(TensormapUpdate update);
std::string text(const void* address);
std::string text(double number);
inline std::string text(const char* words) { return words; }
inline std::string text(std::string_view words) { return std::string(words); }

template <class Integer>
requires std::is_integral_v<Integer> std::string text(Integer number) {
  return std::to_string(number);
}

/// The first `rank` values, in brackets.
std::string text(const Dims& dims, int rank);

/// One line for each tile, with the values that the other fields take beside it.
std::string text(const std::vector<Config>& configs);

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string result;
  ((result += text(parts)), ...);
  return result;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator);

}  // namespace nybl::core
