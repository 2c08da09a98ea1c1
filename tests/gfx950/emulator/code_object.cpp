#include "emulator/code_object.h"

#include <elf.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <sstream>

namespace nybl::emulator {
namespace {

using Kernels = std::map<std::string, Kernel>;

std::istringstream output_of(const std::string& command) {
  std::FILE* pipe = popen(command.c_str(), "r");
  if (pipe == nullptr) throw Fault("cannot start " + command);
  std::string text;
  std::array<char, 4096> chunk{};
  while (const std::size_t size = std::fread(chunk.data(), 1, chunk.size(), pipe)) {
    text.append(chunk.data(), size);
  }
  if (pclose(pipe) != 0) throw Fault(command + " failed");
  return std::istringstream(text);
}

void read_listing(std::istringstream listing, Kernels& kernels) {
  constexpr std::string_view kDirective = "\t.amdhsa_";
  Kernel* kernel = nullptr;
  for (std::string line; std::getline(listing, line);) {
    if (line.ends_with(">:")) {
      const std::size_t start = line.find('<') + 1;
      const std::string name = line.substr(start, line.find_first_of(".>", start) - start);
      kernel = &kernels[name];
      kernel->name = name;
    } else if (kernel == nullptr) {
      continue;
    } else if (line.starts_with(kDirective)) {
      std::istringstream words(line.substr(kDirective.size()));
      std::string field;
      words >> field;
      words >> kernel->descriptor[field];
    } else if (const std::size_t comment = line.find("//"); comment != std::string::npos) {
      const std::string text = line.substr(1, line.find_last_not_of(' ', comment - 1));
      kernel->instructions.push_back(
          decode(text, std::stoull(line.substr(comment + 2), nullptr, 16)));
    }
  }
}

/// The metadata is YAML: a list of kernels whose keys are sorted, so `.wavefront_size` ends each.
void read_metadata(std::istringstream notes, Kernels& kernels) {
  Kernel read;
  for (std::string line; std::getline(notes, line);) {
    const std::size_t dot = line.find_first_not_of(" -");
    if (dot == std::string::npos || line[dot] != '.') continue;
    std::istringstream words(line.substr(dot + 1));
    std::string key;
    std::getline(words, key, ':');
    if (key == "name") words >> read.name;
    if (key == "value_kind") ++read.parameters;
    if (std::int64_t value = 0; words >> value) read.metadata[key] = value;
    if (key == "wavefront_size") {
      kernels.at(read.name).metadata = read.metadata;
      kernels.at(read.name).parameters = read.parameters;
      read = {};
    }
  }
}

}  // namespace

Kernels read_code_object(const void* image) {
  constexpr unsigned kGfx950 = 0x4F;  // EF_AMDGPU_MACH_AMDGCN_GFX950
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  if (header.e_type != ET_DYN || header.e_machine != EM_AMDGPU ||
      (header.e_flags & 0xFF) != kGfx950) {
    throw Fault("the image is not a linked code object for gfx950");
  }

  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  const std::size_t size = header.e_shoff + header.e_shnum * header.e_shentsize;
  if (!file || std::fwrite(image, size, 1, file.get()) != 1 || std::fflush(file.get()) != 0) {
    throw Fault("cannot write a temporary file");
  }
  const std::string path = " /dev/fd/" + std::to_string(fileno(file.get()));

  Kernels kernels;
  read_listing(output_of("'" NYBL_OBJDUMP "' -D -j .text -j .rodata" + path), kernels);
  read_metadata(output_of("'" NYBL_READELF "' --notes" + path), kernels);
  return kernels;
}

}  // namespace nybl::emulator
