// CSV as spreadsheets save it, whatever their locale. What is read can be written back unchanged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybl::core {

struct CsvCell {
  std::string value;     ///< Unquoted, trimmed and in lower case, with '?' for what is not ASCII.
  std::string spelling;  ///< As the file has it.
};

struct CsvRecord {
  int line = 0;
  std::vector<CsvCell> cells;
  std::string line_break;  ///< Empty at the end of the text.
};

struct Csv {
  char delimiter = ',';
  std::vector<CsvRecord> records;  ///< All of the text, with any title and blank lines.
  std::size_t header = 0;          ///< The first record that has the marker.
};

/// Splits UTF-8 text by the delimiter that makes `marker` a cell of its own, if there is one.
std::optional<Csv> parse_csv(std::string_view text, std::string_view marker);
std::string format_csv(const Csv& csv);

/// Takes 8192 also as "8,192", "8.192", "8 192" and "8192.0", but not "8.000", which may be 8 or
/// 8000, nor "8.19E+03", which has lost digits.
std::optional<std::int64_t> parse_whole_number(std::string_view cell);

}  // namespace nybl::core
