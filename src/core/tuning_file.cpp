#include "core/tuning_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "core/csv.h"
#include "core/files.h"
#include "core/limits.h"
#include "core/registry.h"
#include "core/text.h"

namespace nybl::core {
namespace {

constexpr int kVersion = 1;

// Each row carries the version, so that sorting cannot lose it, and last, so that a cut row shows.
constexpr std::array kColumns{"backend",          "operation", "x",       "w",         "precision",
                              "experts",          "n",         "k",       "m",         "tile_m",
                              "tile_n",           "tile_k",    "split_k", "cluster_m", "cluster_n",
                              "tensormap_update", "version"};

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
  Cells(const CsvRecord& header, const CsvRecord& record) : header_(header), record_(record) {}

  std::string operator[](const char* column) const {
    const std::size_t index = std::ranges::find(header_.cells, column) - header_.cells.begin();
    return index < record_.cells.size() ? record_.cells[index] : "";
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
  const CsvRecord& header_;
  const CsvRecord& record_;
};

TuningRow parse_row(const Cells& cells) {
  if (parse_whole_number(cells["version"]) != kVersion) cells.fail("version", text(kVersion));
  const auto types = {DType::bf16, DType::f16, DType::f32, DType::mxfp4};
  const TuningKey key{
      cells.choice("backend", {DeviceType::cpu, DeviceType::cuda, DeviceType::rocm}),
      cells.choice("operation",
                   {Operation::gemm, Operation::grouped_gemm, Operation::swiglu, Operation::moe}),
      cells.choice("x", types),
      cells.choice("w", types),
      cells.choice("precision", {Precision::full, Precision::fast}),
      cells.number("experts", 0, kMaxExperts),
      cells.number("n", 0, kMaxDimension),
      cells.number("k", 0, kMaxDimension),
      cells.number("m", 1, kMaxDimension + 1)};
  if (!std::has_single_bit(static_cast<std::uint64_t>(key.m))) cells.fail("m", "a power of two");
  const bool dense = key.operation == Operation::gemm || key.operation == Operation::swiglu;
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

CsvRecord standard_header() { return {1, {kColumns.begin(), kColumns.end()}}; }

}  // namespace

TuningFile read_tuning(const char* operation, const std::string& path,
                       const std::function<void(const TuningRow&)>& check) {
  std::vector<CsvRecord> records = parse_csv(read_file(operation, path), "backend");
  if (records.empty()) {
    throw Error(concat(operation, ": ", path, ": expected a CSV file with the header ",
                       join(standard_header().cells, ","), ", got no such line"));
  }
  CsvRecord& header = records.front();
  for (std::string& name : header.cells) std::ranges::replace(name, ' ', '_');
  for (const char* column : kColumns) {
    if (const auto count = std::ranges::count(header.cells, column); count != 1) {
      throw Error(concat(operation, ": ", path, ":", header.line, ": expected one column \"",
                         column, "\", got ", count));
    }
  }

  TuningFile file;
  std::map<TuningKey, int> lines;
  for (const CsvRecord& record : std::span(records).subspan(1)) {
    if (record.cells == header.cells || record.cells[0].starts_with('#')) continue;
    try {
      const TuningRow row = parse_row({header, record});
      if (check) check(row);
      const auto [first, is_new] = lines.emplace(row.key, record.line);
      if (!is_new) throw Error(concat("line ", first->second, " already has this key"));
      file.rows.push_back(row);
    } catch (const Error& error) {
      file.skipped.push_back(concat(path, ":", record.line, ": ", error.what()));
    }
  }
  return file;
}

}  // namespace nybl::core

namespace nybl {

TuningFile read_tuning(const std::string& path) {
  return core::read_tuning("read_tuning", path, {});
}

void write_tuning(const std::string& path, std::span<const TuningRow> rows) {
  const core::CsvRecord header = core::standard_header();
  std::string content = core::join(header.cells, ",") + "\n";
  for (const TuningRow& row : rows) {
    const core::CsvRecord record{0, core::format_row(row)};
    try {
      core::parse_row({header, record});
    } catch (const Error& error) {
      throw Error(core::concat("write_tuning: rows[", &row - rows.data(), "]: ", error.what()));
    }
    content += core::join(record.cells, ",") + "\n";
  }
  core::replace_file("write_tuning", path, content);
}

}  // namespace nybl
