#include "core/tuning_row.h"

#include <algorithm>
#include <bit>

#include "core/limits.h"
#include "core/registry.h"
#include "core/text.h"

namespace nybl::core {
namespace {

constexpr int kVersion = 1;

std::size_t index_of(const Columns& columns, const char* name) {
  return std::ranges::find(columns, name) - columns.begin();
}

std::string spell(DeviceType type) { return backend_name(type); }
template <class T>
std::string spell(const T& value) {
  return text(value);
}
template <class T>
std::string spell(const std::optional<T>& value) {
  return value ? text(*value) : "";
}

/// A record, whose cells are found by the names in the header.
class Cells {
 public:
  Cells(const Columns& columns, const CsvRecord& record) : columns_(columns), record_(record) {}

  std::string operator[](const char* column) const {
    const std::size_t index = index_of(columns_, column);
    return index < record_.cells.size() ? record_.cells[index].value : "";
  }

  [[noreturn]] void fail(const char* column, const std::string& expected) const {
    constexpr std::size_t kShown = 40;
    throw Error(concat(column, ": expected ", expected, ", got \"",
                       (*this)[column].substr(0, kShown), "\""));
  }

  std::int64_t number(const char* column, std::int64_t low, std::int64_t high) const {
    const std::optional<std::int64_t> value = parse_whole_number((*this)[column]);
    if (value && *value >= low && *value <= high) return *value;
    fail(column, concat("a number from ", low, " to ", high, " in plain digits"));
  }

  std::optional<int> setting(const char* column) const {
    if ((*this)[column].empty()) return std::nullopt;
    return static_cast<int>(number(column, 1, kMaxDimension));
  }

  template <class Enum>
  Enum choice(const char* column, std::initializer_list<Enum> choices) const {
    std::vector<std::string> names;
    for (const Enum value : choices) {
      if (names.emplace_back(spell(value)) == (*this)[column]) return value;
    }
    fail(column, join(names, " or "));
  }

 private:
  const Columns& columns_;
  const CsvRecord& record_;
};

}  // namespace

TuningRow parse_row(const CsvRecord& record, const Columns& columns) {
  const Cells cells(columns, record);
  if (parse_whole_number(cells["version"]) != kVersion) cells.fail("version", text(kVersion));
  const auto types = {DType::bf16, DType::f16,   DType::f32, DType::mxfp4,
                      DType::fp8,  DType::nvfp4, DType::int4};
  const TuningKey key{
      cells.choice("backend", {DeviceType::cpu, DeviceType::cuda, DeviceType::rocm}),
      cells.choice("operation", {Operation::gemm, Operation::grouped_gemm, Operation::swiglu,
                                 Operation::moe, Operation::swiglu_down, Operation::moe_down}),
      cells.choice("x", types),
      cells.choice("w", types),
      cells.choice("precision", {Precision::full, Precision::fast}),
      cells.number("experts", 0, kMaxExperts),
      cells.number("n", 0, kMaxDimension),
      cells.number("k", 0, kMaxDimension),
      cells.number("m", 1, kMaxDimension + 1)};
  if (!std::has_single_bit(static_cast<std::uint64_t>(key.m))) cells.fail("m", "a power of two");
  const bool dense = key.operation == Operation::gemm || key.operation == Operation::swiglu ||
                     key.operation == Operation::swiglu_down;
  if (dense && key.experts != 1) cells.fail("experts", concat("1 for ", key.operation));

  Config config{cells.setting("tile_m"), cells.setting("tile_n"), cells.setting("tile_k"),
                cells.setting("split_k")};
  if (cells.setting("cluster_m") || cells.setting("cluster_n")) {
    config.cluster =
        Cluster{cells.setting("cluster_m").value_or(1), cells.setting("cluster_n").value_or(1)};
  }
  if (!cells["tensormap_update"].empty()) {
    config.tensormap_update =
        cells.choice("tensormap_update", {TensormapUpdate::smem, TensormapUpdate::gmem});
  }
  return {key, config};
}

std::vector<std::string> format_row(const TuningRow& row) {
  const auto& [key, config] = row;
  const std::optional<Cluster>& cluster = config.cluster;
  return {spell(key.device_type),
          spell(key.operation),
          spell(key.x),
          spell(key.w),
          spell(key.precision),
          spell(key.experts),
          spell(key.n),
          spell(key.k),
          spell(key.m),
          spell(config.tile_m),
          spell(config.tile_n),
          spell(config.tile_k),
          spell(config.split_k),
          cluster ? spell(cluster->m) : "",
          cluster ? spell(cluster->n) : "",
          spell(config.tensormap_update),
          spell(kVersion)};
}

void fill_row(CsvRecord& record, const Columns& columns, const TuningRow& row) {
  const std::vector<std::string> values = format_row(row);
  record.cells.resize(std::max(record.cells.size(), columns.size()));
  for (std::size_t i = 0; i < kTuningColumns.size(); ++i) {
    CsvCell& cell = record.cells[index_of(columns, kTuningColumns[i])];
    const std::optional<std::int64_t> number = parse_whole_number(cell.value);
    if ((number ? text(*number) : cell.value) != values[i]) cell = {values[i], values[i]};
  }
}

}  // namespace nybl::core
