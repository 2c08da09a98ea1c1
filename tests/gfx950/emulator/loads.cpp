// Loads and stores. Each takes effect as late as its waits allow.

#include <algorithm>
#include <cstring>

#include "emulator/wave.h"

namespace nybl::emulator {
namespace {

using In = const Instruction&;
using Words = std::vector<Lanes<std::uint32_t>>;
using LaneData = std::array<std::uint32_t, 4>;

void scatter(const LaneData& data, int lane, Words& words) {
  for (std::size_t word = 0; word < words.size(); ++word) words[word][lane] = data[word];
}

Lanes<LaneData> gather(const Wave& wave, const Operand& source) {
  Lanes<LaneData> result{};
  for (int word = 0; word < source.count; ++word) {
    const auto lanes = wave.vector(source, word);
    for (int lane = 0; lane < kLanes; ++lane) result[lane].at(word) = lanes[lane];
  }
  return result;
}

void scalar_load(Wave& wave, In in) {
  const std::uint64_t address = wave.scalar64(in[1]) + wave.scalar(in[2]);
  Words words(in[0].count);
  for (int word = 0; word < in[0].count; ++word) {
    wave.memory.read(address + 4 * word, words[word].data(), 4);
  }
  wave.issue_load(Queue::scalar_memory, in[0], std::move(words));
}

Lanes<std::uint64_t> global_addresses(const Wave& wave, In in, const Operand& per_lane) {
  if (in[2].kind != Operand::Kind::off) throw Fault("unknown addressing mode");
  auto addresses = wave.vector64(per_lane);
  for (auto& address : addresses) address += in.modifier("offset");
  return addresses;
}

template <int Bytes>
void global_load(Wave& wave, In in) {
  const auto addresses = global_addresses(wave, in, in[1]);
  Words words(in[0].count);
  wave.for_active_lanes([&](int lane) {
    LaneData data{};
    wave.memory.read(addresses[lane], data.data(), Bytes);
    scatter(data, lane, words);
  });
  wave.issue_load(Queue::vector_memory, in[0], std::move(words));
}

template <int Bytes, int FirstByte = 0>
void global_store(Wave& wave, In in) {
  const auto addresses = global_addresses(wave, in, in[0]);
  const auto data = gather(wave, in[1]);
  wave.for_active_lanes([&](int lane) {
    wave.memory.write(addresses[lane], reinterpret_cast<const char*>(&data[lane]) + FirstByte,
                      Bytes);
  });
  ++wave.activity.stores;
  wave.activity.stored_bytes += Bytes;
  wave.issue(Queue::vector_memory, [] {});  // It counts in vmcnt.
}

Lds::AccessId begin(Wave& wave, In in, Lds::Kind kind) {
  wave.activity.used_lds = true;
  return wave.lds.begin(kind, wave.index, in);
}

/// `buffer_load ... offen lds` from a raw buffer. A lane past the buffer's size copies zeros.
/// A byte is widened to a word.
template <int Bytes>
void copy_to_lds(Wave& wave, In in) {
  constexpr int kWritten = std::max(Bytes, kWordBytes);
  const std::uint64_t base = wave.scalar64(in[1]);
  const bool raw = base >> 48 == 0 && wave.scalar(in[1], 3) == 0x00020000;
  if (in.modifiers.size() != 2 || !raw || wave.scalar(in[2]) != 0) {
    throw Fault("unknown addressing mode");
  }
  const std::uint32_t size = wave.scalar(in[1], 2);
  const auto offsets = wave.vector(in[0]);
  const Lds::AccessId access = begin(wave, in, Lds::Kind::copy);

  Lanes<LaneData> data{};
  Lanes<std::byte*> targets{};
  wave.for_active_lanes([&](int lane) {
    if (offsets[lane] < size) wave.memory.read(base + offsets[lane], &data[lane], Bytes);
    targets[lane] =
        wave.lds.touch(access, std::uint64_t{wave.scalar(kM0)} + kWritten * lane, kWritten);
  });
  ++wave.copies_in_flight;
  wave.issue(Queue::vector_memory, [&wave, access, data, targets] {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (targets[lane] != nullptr) std::memcpy(targets[lane], &data[lane], kWritten);
    }
    wave.lds.end(access);
    --wave.copies_in_flight;
  });
}

/// Reads `Bytes` bytes at each of `offsets` from a lane's address.
template <int Bytes>
void read_lds(Wave& wave, In in, std::initializer_list<std::int64_t> offsets) {
  const auto addresses = wave.vector(in[1]);
  const Lds::AccessId access = begin(wave, in, Lds::Kind::read);
  wave.activity.bank_conflicts += offsets.size() * bank_conflicts(addresses, wave.exec(), Bytes);
  Words words(in[0].count);
  wave.for_active_lanes([&](int lane) {
    LaneData data{};
    std::uint32_t* next = data.data();
    for (const std::int64_t offset : offsets) {
      std::memcpy(next, wave.lds.touch(access, addresses[lane] + offset, Bytes), Bytes);
      next += Bytes / 4;
    }
    scatter(data, lane, words);
  });
  wave.issue_load(Queue::lds, in[0], std::move(words), [&wave, access] { wave.lds.end(access); });
}

template <int Bytes>
void lds_read(Wave& wave, In in) {
  read_lds<Bytes>(wave, in, {in.modifier("offset")});
}

void lds_read_pair(Wave& wave, In in) {
  read_lds<4>(wave, in, {256 * in.modifier("offset0"), 256 * in.modifier("offset1")});
}

/// Each lane gets the value of the lane that it addresses, through LDS's crossbar but not its
/// memory.
void permute(Wave& wave, In in) {
  const auto addresses = wave.vector(in[1]);
  const auto values = wave.vector(in[2]);
  Words words(1);
  wave.for_active_lanes([&](int lane) {
    const int source = addresses[lane] / kWordBytes % kLanes;
    if ((wave.exec() >> source & 1) == 0) throw Fault("a permutation reads an inactive lane");
    words[0][lane] = values[source];
  });
  wave.issue_load(Queue::lds, in[0], std::move(words));
}

/// The bytes change at once, for the wave's own reads; any other wave's would be a hazard.
template <int Bytes>
void lds_write(Wave& wave, In in) {
  const auto addresses = wave.vector(in[0]);
  const auto data = gather(wave, in[1]);
  const Lds::AccessId access = begin(wave, in, Lds::Kind::write);
  wave.for_active_lanes([&](int lane) {
    std::memcpy(wave.lds.touch(access, addresses[lane] + in.modifier("offset"), Bytes), &data[lane],
                Bytes);
  });
  wave.issue(Queue::lds, [&wave, access] { wave.lds.end(access); });
}

}  // namespace

InstructionSet memory_instructions() {
  return {
      {"s_load_dword", {scalar_load}},
      {"s_load_dwordx2", {scalar_load}},
      {"s_load_dwordx4", {scalar_load}},
      {"s_load_dwordx8", {scalar_load}},
      {"global_load_ubyte", {global_load<1>, {"offset"}}},
      {"global_load_ushort", {global_load<2>, {"offset"}}},
      {"global_load_dword", {global_load<4>, {"offset"}}},
      {"global_load_dwordx2", {global_load<8>, {"offset"}}},
      {"global_load_dwordx4", {global_load<16>, {"offset"}}},
      {"global_store_byte", {global_store<1>, {"offset"}}},
      {"global_store_byte_d16_hi", {global_store<1, 2>, {"offset"}}},
      {"global_store_short", {global_store<2>, {"offset"}}},
      {"global_store_short_d16_hi", {global_store<2, 2>, {"offset"}}},
      {"global_store_dword", {global_store<4>, {"offset"}}},
      {"global_store_dwordx2", {global_store<8>, {"offset"}}},
      {"global_store_dwordx4", {global_store<16>, {"offset"}}},
      {"buffer_load_ubyte", {copy_to_lds<1>, {"offen", "lds"}}},
      {"buffer_load_dword", {copy_to_lds<4>, {"offen", "lds"}}},
      {"buffer_load_dwordx4", {copy_to_lds<16>, {"offen", "lds"}}},
      {"ds_bpermute_b32", {permute}},
      {"ds_read_b32", {lds_read<4>, {"offset"}}},
      {"ds_read_b128", {lds_read<16>, {"offset"}}},
      {"ds_read2st64_b32", {lds_read_pair, {"offset0", "offset1"}}},
      {"ds_write_b128", {lds_write<16>, {"offset"}}},
  };
}

}  // namespace nybl::emulator
