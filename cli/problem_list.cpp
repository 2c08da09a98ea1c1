#include "cli/problem_list.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <string_view>

#include "nybl/error.h"

namespace nybl::cli {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { advance_to(0); }

  std::vector<Extents> list() {
    while (true) {
      problems_.push_back(problem());
      if (at_ != text_.size()) expect(',');
      if (at_ == text_.size()) return problems_;
    }
  }

 private:
  Extents problem() {
    Extents extents;
    expect('(');
    for (std::int64_t* extent : {&extents.m, &extents.n, &extents.k}) {
      *extent = size();
      expect(',');
    }
    const std::size_t batch_at = at_;
    if (size() != 1) fail("L = 1", batch_at);
    expect(')');
    return extents;
  }

  std::int32_t size() {
    std::int32_t value = 0;
    const auto [end, error] = std::from_chars(text_.begin() + at_, text_.end(), value);
    if (error != std::errc{} || value < 0) fail("a size from 0 to 2147483647", at_);
    advance_to(end - text_.begin());
    return value;
  }

  void expect(char symbol) {
    if (at_ == text_.size() || text_[at_] != symbol) fail({'\'', symbol, '\''}, at_);
    advance_to(at_ + 1);
  }

  void advance_to(std::size_t position) {
    at_ = std::min(text_.find_first_not_of(" \t\r\n", position), text_.size());
  }

  [[noreturn]] void fail(const std::string& expected, std::size_t position) const {
    constexpr std::size_t kContext = 36;
    const std::size_t first = position - std::min(position, kContext);
    std::string excerpt(text_.substr(first, 2 * kContext));
    for (char& symbol : excerpt) {
      if (symbol == '\t' || symbol == '\r' || symbol == '\n') symbol = ' ';
    }
    throw Error("--problem_sizes_mnkl: expected " + expected + " at character " +
                std::to_string(position + 1) + ", after " + std::to_string(problems_.size()) +
                " whole (M,N,K,L)\n  " + excerpt + "\n  " + std::string(position - first, ' ') +
                "^");
  }

  std::string_view text_;
  std::size_t at_ = 0;
  std::vector<Extents> problems_;
};

}  // namespace

std::vector<Extents> parse_problem_list(const std::string& text) { return Parser(text).list(); }

}  // namespace nybl::cli
