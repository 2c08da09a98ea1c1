#include "core/csv.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace nybl::core {
namespace {

std::string plain(std::string cell) {
  // A byte order mark, the spaces that group digits, and the end-of-file mark of DOS.
  for (const std::string_view blank : {"\uFEFF", "\u202F", "\u00A0", "\x1A"}) {
    for (std::size_t at = cell.find(blank); at != std::string::npos; at = cell.find(blank, at)) {
      cell.replace(at, blank.size(), 1, ' ');
    }
  }
  for (char& c : cell) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
    if (static_cast<unsigned char>(c) > 0x7F) c = '?';
  }
  cell.erase(cell.find_last_not_of(" \t\r\n") + 1);
  return cell.erase(0, cell.find_first_not_of(" \t\r\n"));
}

std::vector<CsvRecord> split(std::string_view text, char delimiter) {
  std::vector<CsvRecord> records;
  CsvRecord record{1, {}, {}};
  std::string cell;
  std::size_t start = 0;
  bool quoted = false;
  int line = 1;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    const bool at_end = at == text.size();
    const char c = at_end ? '\n' : text[at];
    const bool ends_line = c == '\n' || c == '\r';
    const std::size_t length = text.substr(at).starts_with("\r\n") ? 2 : 1;
    line += ends_line ? 1 : 0;
    if (quoted && !at_end) {
      if (text.substr(at).starts_with("\"\"")) {
        cell += text[++at];
      } else if (c == '"') {
        quoted = false;
      } else {
        cell += c;
      }
    } else if (c == '"' && plain(cell).empty() && text.find('"', at + 1) != std::string::npos) {
      quoted = true;
    } else if (c == delimiter || ends_line) {
      record.cells.push_back(
          {plain(std::exchange(cell, {})), std::string(text.substr(start, at - start))});
      start = at + length;
      if (ends_line) {
        record.line_break = std::string(text.substr(at, length));
        records.push_back(std::exchange(record, {line, {}, {}}));
      }
    } else {
      cell += c;
    }
    at += length - 1;
  }
  return records;
}

}  // namespace

std::optional<Csv> parse_csv(std::string_view text, std::string_view marker) {
  for (const char delimiter : {',', ';', '\t', '|'}) {
    std::vector<CsvRecord> records = split(text, delimiter);
    for (std::size_t index = 0; index < records.size(); ++index) {
      const std::vector<CsvCell>& cells = records[index].cells;
      if (cells.size() > 1 && std::ranges::count(cells, marker, &CsvCell::value) > 0) {
        return Csv{delimiter, std::move(records), index};
      }
    }
  }
  return std::nullopt;
}

std::string format_csv(const Csv& csv) {
  std::string text;
  for (const CsvRecord& record : csv.records) {
    for (const CsvCell& cell : record.cells) {
      if (&cell != record.cells.data()) text += csv.delimiter;
      text += cell.spelling;
    }
    text += record.line_break;
  }
  return text;
}

std::optional<std::int64_t> parse_whole_number(std::string_view cell) {
  if (cell.starts_with('+') || cell.starts_with('\'')) cell.remove_prefix(1);
  const std::size_t point = cell.find_last_of(".,");
  if (point != std::string_view::npos &&
      cell.find_first_not_of('0', point + 1) == std::string::npos) {
    if (cell.size() - point - 1 == 3 && point <= 3) return std::nullopt;
    const bool groups_thousands = cell.find(cell[point]) != point;
    if (!groups_thousands) cell = cell.substr(0, point);
  }
  std::string digits;
  for (std::size_t at = 0; at < cell.size(); ++at) {
    const bool separates = at > 0 && (cell.size() - at) % 4 == 0 &&
                           std::string_view(",. '").find(cell[at]) != std::string_view::npos;
    if (!separates) digits += cell[at];
  }
  std::int64_t value = 0;
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

}  // namespace nybl::core
