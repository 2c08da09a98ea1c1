#include "core/csv.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace nybl::core {
namespace {

/// Only ASCII means anything in these files, so other characters need not survive.
std::string to_ascii(std::string_view bytes) {
  std::string text;
  const bool big_endian = bytes.starts_with("\xFE\xFF");
  if (big_endian || bytes.starts_with("\xFF\xFE")) {
    for (std::size_t at = 2; at + 1 < bytes.size(); at += 2) {
      const char high = bytes[at + (big_endian ? 0 : 1)];
      const char low = bytes[at + (big_endian ? 1 : 0)];
      text += high == 0 ? low : high == ' ' && low == '/' ? ' ' : '?';  // U+202F is a space.
    }
  } else {
    text = bytes;
  }
  // A byte order mark; spaces that do not break, in UTF-8 and Latin-1; the end-of-file mark of DOS.
  for (const std::string_view blank :
       {"\xEF\xBB\xBF", "\xE2\x80\xAF", "\xC2\xA0", "\xA0", "\x1A"}) {
    for (std::size_t at = text.find(blank); at != std::string::npos; at = text.find(blank, at)) {
      text.replace(at, blank.size(), 1, ' ');
    }
  }
  for (char& c : text) {
    if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
    if (c == '\0' || static_cast<unsigned char>(c) > 0x7F) c = '?';
  }
  return text;
}

std::string trimmed(std::string_view cell) {
  const std::size_t first = cell.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return std::string(cell.substr(first, cell.find_last_not_of(" \t\r\n") - first + 1));
}

std::vector<CsvRecord> split(std::string_view text, char delimiter) {
  std::vector<CsvRecord> records;
  CsvRecord record{1, {}};
  std::string cell;
  bool quoted = false;
  int line = 1;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    const bool at_end = at == text.size();
    const char c = at_end ? '\n' : text[at];
    if (c == '\r' && text.substr(at).starts_with("\r\n")) continue;
    const bool ends_line = c == '\n' || c == '\r';
    line += ends_line ? 1 : 0;
    if (quoted && !at_end) {
      if (text.substr(at).starts_with("\"\"")) {
        cell += text[++at];
      } else if (c == '"') {
        quoted = false;
      } else {
        cell += c;
      }
    } else if (c == '"' && trimmed(cell).empty() && text.find('"', at + 1) != std::string::npos) {
      quoted = true;
    } else if (c == delimiter || ends_line) {
      record.cells.push_back(trimmed(std::exchange(cell, {})));
      if (ends_line) records.push_back(std::exchange(record, {line, {}}));
    } else {
      cell += c;
    }
  }
  std::erase_if(records, [](const CsvRecord& r) {
    return std::ranges::all_of(r.cells, &std::string::empty);
  });
  return records;
}

}  // namespace

std::vector<CsvRecord> parse_csv(std::string_view bytes, std::string_view marker) {
  const std::string text = to_ascii(bytes);
  for (const char delimiter : {',', ';', '\t', '|'}) {
    std::vector<CsvRecord> records = split(text, delimiter);
    const auto header = std::ranges::find_if(records, [&](const CsvRecord& record) {
      return record.cells.size() > 1 && std::ranges::count(record.cells, marker) > 0;
    });
    if (header == records.end()) continue;
    records.erase(records.begin(), header);
    return records;
  }
  return {};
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
