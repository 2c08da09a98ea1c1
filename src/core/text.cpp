#include "core/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <span>

namespace nybl::core {
namespace {

template <class Enum>
std::string name_of(Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names.begin()[index] : concat("unknown (", index, ")");
}

template <class... Arguments>
std::string digits(Arguments... arguments) {
  std::array<char, 32> buffer{};
  char* const first = buffer.data();
  return {first, std::to_chars(first, first + buffer.size(), arguments...).ptr};
}

/// Like "tile_m=16, split_k=1|2": each field that is set, with its distinct values.
std::string fields(std::span<const Config> configs) {
  std::vector<std::string> result;
  const auto add = [&](const char* name, auto field) {
    std::vector<std::string> values;
    for (const Config& config : configs) {
      const auto& value = config.*field;
      if (value && std::ranges::count(values, text(*value)) == 0) values.push_back(text(*value));
    }
    if (!values.empty()) result.push_back(concat(name, "=", join(values, "|")));
  };
  add("tile_m", &Config::tile_m);
  add("tile_n", &Config::tile_n);
  add("tile_k", &Config::tile_k);
  add("split_k", &Config::split_k);
  add("cluster", &Config::cluster);
  add("tensormap_update", &Config::tensormap_update);
  return join(result, ", ");
}

}  // namespace

std::string text(DType dtype) {
  return name_of(
      dtype, {"bf16", "f16", "f32", "f64", "u8", "i32", "i64", "mxfp4", "fp8", "nvfp4", "int4"});
}

std::string text(const Scaling& scaling) {
  return concat(scaling.dtype, " scales for blocks of ", scaling.block.rows, " x ",
                scaling.block.cols, scaling.has_zeros ? ", with zeros" : "");
}

std::string text(Format format) { return text(row_of(format).dtype); }

std::string text(Device device) {
  const std::string type = name_of(device.type, {"cpu", "cuda", "rocm"});
  return device == Device{} ? type : concat(type, ":", device.index);
}

std::string text(Operation operation) {
  return name_of(operation, {"gemm", "grouped_gemm", "swiglu", "moe", "swiglu_down", "moe_down"});
}

std::string text(Cluster cluster) { return concat(cluster.m, "x", cluster.n); }
std::string text(Precision precision) { return name_of(precision, {"full", "fast"}); }
std::string text(TensormapUpdate update) { return name_of(update, {"smem", "gmem"}); }
std::string text(double number) { return digits(number); }

std::string text(const void* address) {
  if (address == nullptr) return "null";
  return concat("0x", digits(reinterpret_cast<std::uintptr_t>(address), 16));
}

std::string text(const Dims& dims, int rank) {
  std::vector<std::string> values;
  for (const std::int64_t value : std::span(dims).first(std::clamp(rank, 0, kMaxRank))) {
    values.push_back(text(value));
  }
  return concat("[", join(values, ", "), "]");
}

std::string text(const std::vector<Config>& configs) {
  std::map<std::array<int, 3>, std::vector<Config>> by_tile;
  for (const Config& c : configs) {
    by_tile[{c.tile_m.value_or(0), c.tile_n.value_or(0), c.tile_k.value_or(0)}].push_back(c);
  }
  std::string lines;
  for (const auto& [tile, alike] : by_tile) lines += concat("\n  ", fields(alike));
  return lines;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string result;
  for (const std::string& part : parts) {
    if (&part != parts.data()) result += separator;
    result += part;
  }
  return result;
}

}  // namespace nybl::core

std::string nybl::to_string(const Config& config) {
  return core::concat("Config(", core::fields({&config, 1}), ")");
}
