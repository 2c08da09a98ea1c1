#include "emulator/instruction.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <sstream>

namespace nybl::emulator {
namespace {

std::optional<std::int64_t> parse_integer(const std::string& word) {
  char* end = nullptr;
  const std::int64_t value = std::strtoll(word.c_str(), &end, 0);
  return end != word.c_str() && *end == '\0' ? std::optional(value) : std::nullopt;
}

std::optional<Operand> parse_operand(const std::string& word) {
  using Kind = Operand::Kind;
  if (word == "off") return Operand{};
  if (word == "vcc") return kVcc;
  if (word == "exec") return kExec;
  if (word == "m0") return kM0;
  if (const auto value = parse_integer(word)) return Operand{Kind::constant, 0, 0, *value};
  if (word == "0.5" || word == "1.0" || word == "2.0" || word == "4.0") {
    return Operand{Kind::constant, 0, 0, std::bit_cast<std::uint32_t>(std::stof(word))};
  }
  if (word.starts_with("|v")) {
    auto magnitude = parse_operand(word.substr(1, word.size() - 2));
    if (magnitude) magnitude->mask = 0x7FFFFFFF;
    return magnitude;
  }
  if (word[0] != 's' && word[0] != 'v') return std::nullopt;

  const Kind kind = word[0] == 's' ? Kind::scalar : Kind::vector;
  if (const auto index = parse_integer(word.substr(1))) return Operand{kind, int(*index), 1};
  int first = 0;
  int last = 0;
  if (std::sscanf(word.c_str() + 1, "[%d:%d]", &first, &last) != 2) return std::nullopt;
  return Operand{kind, first, last - first + 1};
}

std::int64_t modifier_value(const std::string& rest) {
  if (rest.empty()) return 1;
  if (rest[1] != '[') return std::stoll(rest.substr(1), nullptr, 0);
  std::int64_t mask = 0;
  for (std::size_t at = 2; at < rest.size(); at += 2) mask |= (rest[at] - '0') << (at / 2 - 1);
  return mask;
}

/// An SDWA modifier, which picks a byte or a half of a source. Results must fill their register.
bool select_part(const std::string& word, std::vector<Operand>& operands) {
  if (word == "dst_sel:DWORD" || word == "dst_unused:UNUSED_PAD") return true;
  if (!word.starts_with("src0_sel:") && !word.starts_with("src1_sel:")) return false;
  if (word.ends_with("DWORD")) return true;
  const int bits = word.find("BYTE") != std::string::npos ? 8 : 16;
  Operand& source = operands.at(1 + word[3] - '0');
  source.shift = bits * (word.back() - '0');
  source.mask = (1U << bits) - 1;
  return true;
}

const Definition* find_definition(std::string mnemonic) {
  static const InstructionSet known = [] {
    InstructionSet all = scalar_instructions();
    all.merge(vector_instructions());
    all.merge(memory_instructions());
    all.merge(matrix_instructions());
    return all;
  }();
  for (const std::string_view encoding : {"_e32", "_e64", "_sdwa"}) {
    if (mnemonic.ends_with(encoding)) mnemonic.resize(mnemonic.size() - encoding.size());
  }
  const auto found = known.find(mnemonic);
  return found == known.end() ? nullptr : &found->second;
}

}  // namespace

std::int64_t Instruction::modifier(std::string_view name, std::int64_t absent) const {
  const auto found = modifiers.find(name);
  return found == modifiers.end() ? absent : found->second;
}

Instruction decode(const std::string& text, std::uint64_t address) {
  Instruction result{address, text, {}, {}, {}};
  std::istringstream words(text);
  words >> result.mnemonic;
  const Definition* definition = find_definition(result.mnemonic);
  if (definition == nullptr) return result;

  for (std::string word; words >> word;) {
    if (word.ends_with(',')) word.pop_back();
    if (const auto operand = parse_operand(word)) {
      result.operands.push_back(*operand);
      continue;
    }
    if (select_part(word, result.operands)) continue;
    const std::string name = word.substr(0, word.find_first_of(":("));
    if (std::ranges::count(definition->modifiers, name) == 0) return result;
    result.modifiers[name] = modifier_value(word.substr(name.size()));
  }
  result.semantics = definition->semantics;
  return result;
}

}  // namespace nybl::emulator
