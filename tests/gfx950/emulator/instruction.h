// A machine instruction, decoded from llvm-objdump's text, and the tables that give it meaning.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace nybl::emulator {

/// What a kernel must not do, or what the emulator does not know.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Operand {
  enum class Kind : std::uint8_t { scalar, vector, constant, off };

  Kind kind = Kind::off;
  int first = 0;  ///< Registers.
  int count = 0;
  std::int64_t value = 0;
  // A vector instruction may take only part of a source: a byte, a half, or all but the sign.
  int shift = 0;
  std::uint32_t mask = ~0U;
};

// The hardware numbers these among the scalar registers.
inline constexpr Operand kVcc{Operand::Kind::scalar, 106, 2};
inline constexpr Operand kM0{Operand::Kind::scalar, 124, 1};
inline constexpr Operand kExec{Operand::Kind::scalar, 126, 2};

class Wave;
struct Instruction;
using Semantics = void (*)(Wave&, const Instruction&);

struct Instruction {
  std::uint64_t address = 0;
  std::string text;
  std::string mnemonic;
  std::vector<Operand> operands;
  /// `offset:8`, `vmcnt(0)` or `lds`. A list of flags, as in `op_sel:[0,1]`, becomes a bit mask.
  std::map<std::string, std::int64_t, std::less<>> modifiers;
  /// Null if the mnemonic, an operand or a modifier is unknown.
  Semantics semantics = nullptr;

  const Operand& operator[](int index) const { return operands.at(index); }
  std::int64_t modifier(std::string_view name, std::int64_t absent = 0) const;
};

Instruction decode(const std::string& text, std::uint64_t address = 0);

struct Definition {
  Semantics semantics;
  std::vector<std::string> modifiers{};  ///< Those that it honours.
};

/// By mnemonic, without the `_e32`, `_e64` or `_sdwa` that names the encoding.
using InstructionSet = std::map<std::string, Definition>;
InstructionSet scalar_instructions();
InstructionSet vector_instructions();
InstructionSet memory_instructions();
InstructionSet matrix_instructions();

}  // namespace nybl::emulator
