#include "core/tuning_file.h"

#include <algorithm>
#include <cwchar>
#include <locale>
#include <map>

#include "core/csv.h"
#include "core/files.h"
#include "core/text.h"
#include "core/tuning_row.h"

namespace nybl::core {
namespace {

using RowCheck = std::function<void(const TuningRow&)>;

std::string standard_header() { return join({kTuningColumns.begin(), kTuningColumns.end()}, ","); }

/// The header's names, also where someone has typed "Tile M".
Columns names_in(const CsvRecord& record) {
  Columns names;
  for (const CsvCell& cell : record.cells) {
    std::ranges::replace(names.emplace_back(cell.value), ' ', '_');
  }
  return names;
}

bool is_utf8_text(const std::string& bytes) {
  using Utf8 = std::codecvt<char32_t, char8_t, std::mbstate_t>;
  const auto* const first = reinterpret_cast<const char8_t*>(bytes.data());
  std::mbstate_t state{};
  const std::size_t valid = std::use_facet<Utf8>(std::locale::classic())
                                .length(state, first, first + bytes.size(), bytes.size());
  return valid == bytes.size() && bytes.find('\0') == std::string::npos;
}

/// A file's rows, within all else that it holds.
class Table {
 public:
  Table(const char* operation, const std::string& path, const std::string& content,
        const RowCheck& check = {}) {
    const std::string place = concat(operation, ": ", path, ":");
    if (!is_utf8_text(content)) {
      throw Error(concat(place, " expected UTF-8 text, got another encoding or no text; in a ",
                         "spreadsheet save it as \"CSV UTF-8\", and in an editor as UTF-8"));
    }
    std::optional<Csv> csv = parse_csv(content, "backend");
    if (!csv) {
      throw Error(concat(place, " expected a CSV file with the header ", standard_header(),
                         ", got no such line"));
    }
    csv_ = std::move(*csv);
    last_ = csv_.header;
    columns_ = names_in(csv_.records[csv_.header]);
    for (const char* column : kTuningColumns) {
      if (const auto count = std::ranges::count(columns_, column); count != 1) {
        throw Error(concat(place, csv_.records[csv_.header].line, ": expected one column \"",
                           column, "\", got ", count));
      }
    }
    for (std::size_t index = csv_.header + 1; index < csv_.records.size(); ++index) {
      try {
        read_record(index, check);
      } catch (const Error& error) {
        file_.skipped.push_back(concat(path, ":", csv_.records[index].line, ": ", error.what()));
      }
    }
  }

  /// As it was read.
  const TuningFile& file() const { return file_; }
  std::string content() const { return format_csv(csv_); }

  /// In place of the row with its key, or else after the last row.
  void put(const TuningRow& row) {
    const auto [entry, is_new] = records_.emplace(row.key, last_ + 1);
    if (is_new) {
      std::string& line_break = csv_.records[last_].line_break;
      if (line_break.empty()) line_break = last_ > 0 ? csv_.records[0].line_break : "\n";
      csv_.records.insert(csv_.records.begin() + static_cast<std::ptrdiff_t>(++last_),
                          CsvRecord{0, {}, line_break});
    }
    fill_row(csv_.records[entry->second], columns_, row);
  }

 private:
  void read_record(std::size_t index, const RowCheck& check) {
    const CsvRecord& record = csv_.records[index];
    const bool blank = std::ranges::all_of(record.cells, &std::string::empty, &CsvCell::value);
    if (blank || record.cells[0].value.starts_with('#') || names_in(record) == columns_) return;
    const TuningRow row = parse_row(record, columns_);
    if (check) check(row);
    const auto [first, is_new] = records_.emplace(row.key, index);
    if (!is_new) {
      throw Error(concat("line ", csv_.records[first->second].line, " already has this key"));
    }
    file_.rows.push_back(row);
    last_ = index;
  }

  Csv csv_;
  Columns columns_;
  TuningFile file_;
  std::map<TuningKey, std::size_t> records_;
  std::size_t last_ = 0;  ///< The record of the last row, or the header.
};

/// So that no row is written that could not be read again.
void check_rows(const char* operation, std::span<const TuningRow> rows) {
  const Columns columns(kTuningColumns.begin(), kTuningColumns.end());
  for (const TuningRow& row : rows) {
    CsvRecord record;
    fill_row(record, columns, row);
    try {
      parse_row(record, columns);
    } catch (const Error& error) {
      throw Error(concat(operation, ": rows[", &row - rows.data(), "]: ", error.what()));
    }
  }
}

}  // namespace

TuningFile read_tuning(const char* operation, const std::string& path, const RowCheck& check) {
  return Table(operation, path, read_file(operation, path), check).file();
}

}  // namespace nybl::core

namespace nybl {

TuningFile read_tuning(const std::string& path) {
  return core::read_tuning("read_tuning", path, {});
}

void write_tuning(const std::string& path, std::span<const TuningRow> rows) {
  core::check_rows("write_tuning", rows);
  std::string content = core::standard_header() + "\n";
  for (const TuningRow& row : rows) content += core::join(core::format_row(row), ",") + "\n";
  core::change_file("write_tuning", path, [&](const std::string&) { return content; });
}

void update_tuning(const std::string& path, std::span<const TuningRow> rows) {
  const char* const operation = "update_tuning";
  core::check_rows(operation, rows);
  core::change_file(operation, path, [&](const std::string& old) {
    core::Table table(operation, path, old.empty() ? core::standard_header() + "\n" : old);
    // One of them may be the row to replace, and would then stand twice once it is mended.
    if (const std::vector<std::string>& bad = table.file().skipped; !bad.empty()) {
      throw Error(core::concat(operation, ": mend these rows first, or put # before them\n  ",
                               core::join(bad, "\n  ")));
    }
    for (const TuningRow& row : rows) table.put(row);
    return rows.empty() ? old : table.content();
  });
}

}  // namespace nybl
