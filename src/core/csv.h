// Reads CSV as spreadsheets save it, whatever their locale.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybl::core {

struct CsvRecord {
  int line = 0;
  std::vector<std::string> cells;  ///< Unquoted, trimmed and in lower case.
};

/// The header, which is the first record with a cell `marker`, and the records after it that are
/// not blank. Empty if there is no header. The delimiter and the encoding are found from `bytes`.
std::vector<CsvRecord> parse_csv(std::string_view bytes, std::string_view marker);

/// Takes 8192 also as "8,192", "8.192", "8 192" and "8192.0", but not "8.000", which may be 8 or
/// 8000, nor "8.19E+03", which has lost digits.
std::optional<std::int64_t> parse_whole_number(std::string_view cell);

}  // namespace nybl::core
