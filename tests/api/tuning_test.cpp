#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/support/device_test.h"
#include "tests/support/feed_forward_case.h"
#include "tests/support/gemm_case.h"

namespace nybl::test {
namespace {

using enum DType;
namespace fs = std::filesystem;

const std::string kHeader =
    "backend,operation,x,w,precision,experts,n,k,m,tile_m,tile_n,tile_k,split_k,cluster_m,"
    "cluster_n,tensormap_update,version\n";
const std::string kLine = "hopper,moe,bf16,mxfp4,fast,32,2880,8192,16,16,64,,4,1,2,gmem,1\n";
const TuningRow kRow{
    {DeviceType::cuda, Operation::moe, bf16, mxfp4, Precision::fast, 32, 2880, 8192, 16},
    {16, 64, std::nullopt, 4, Cluster{1, 2}, TensormapUpdate::gmem}};

TuningRow changed(TuningRow row, std::int64_t m, int split_k) {
  row.key.m = m;
  row.config.split_k = split_k;
  return row;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (std::size_t at = text.find(from); at != std::string::npos;
       at = text.find(from, at + to.size())) {
    text = text.substr(0, at).append(to).append(text, at + from.size());
  }
  return text;
}

class Folder {
 public:
  Folder() { fs::create_directory(path_); }
  ~Folder() {
    clear_tuning();
    fs::remove_all(path_);
  }

  std::string file() const { return path_ / "tuning.csv"; }
  std::string holding(const std::string& content) const {
    std::ofstream(file(), std::ios::binary) << content;
    return file();
  }
  std::string content() const {
    std::ifstream stream(file(), std::ios::binary);
    return {std::istreambuf_iterator<char>(stream), {}};
  }
  std::ptrdiff_t count() const { return std::distance(fs::directory_iterator(path_), {}); }

 private:
  fs::path path_ = fs::temp_directory_path() / ("nybl-tuning-" + std::to_string(getpid()));
};

TEST(TuningFiles, AreWrittenAsPlainCsv) {
  const Folder folder;
  write_tuning(folder.holding("old"), {&kRow, 1});
  EXPECT_EQ(folder.content(), kHeader + kLine);
  EXPECT_EQ(folder.count(), 1);
}

TEST(TuningFiles, AreKeptWhenWritingFails) {
  const Folder folder;
  const std::string path = folder.holding(kHeader + kLine);
  TuningRow bad = kRow;
  bad.key.m = 3;
  EXPECT_TRUE(fails_with([&] { write_tuning(path, {&bad, 1}); }, {"rows[0]: m: ", "power of two"}));
  EXPECT_TRUE(fails_with([&] { update_tuning(path, {&bad, 1}); }, {"rows[0]: m: "}));
  EXPECT_TRUE(fails_with([&] { write_tuning(path + "/below", {}); }, {"write_tuning: ", "/below"}));
  EXPECT_EQ(read_tuning(path).rows, std::vector{kRow});
  EXPECT_EQ(folder.count(), 1);
}

TEST(TuningFiles, SurviveSpreadsheets) {
  const std::string plain = kHeader + kLine;
  const std::string semicolons = replaced(plain, ",", ";");
  const Folder folder;
  const std::vector<std::string> variants{
      plain,
      replaced(plain, ",", "\t"),
      "Größe ≤ 8192\n" + plain,
      "\xEF\xBB\xBF" + replaced(plain, "\n", "\r\n"),
      replaced(plain, "\n", "\r"),
      "sep=;\n" + replaced(semicolons, "8192", "8.192"),
      replaced(semicolons, "8192", "8192,00"),
      replaced(plain, "8192", "\"8,192\""),
      replaced(plain, "8192",
               "8\xC2\xA0"
               "192"),
      replaced(plain, "8192", "8192.0"),
      "H100 results,,\n\n" + kHeader + ",,,\n" + kLine + "\n",
      replaced(plain, ",", " , "),
      replaced(replaced(plain, "tile_m", "Tile M"), "hopper", "Hopper"),
      "note," + kHeader + "\"two\nlines, \"\"quoted\"\"\"," + kLine,
      plain.substr(0, plain.size() - 1)};
  for (const std::string& variant : variants) {
    const TuningFile file = read_tuning(folder.holding(variant));
    EXPECT_EQ(file.rows, std::vector{kRow}) << variant;
    EXPECT_EQ(file.skipped, std::vector<std::string>{}) << variant;

    update_tuning(folder.file(), {&kRow, 1});
    EXPECT_EQ(folder.content(), variant);
    const std::vector rows{changed(kRow, 16, 8), changed(kRow, 32, 2)};
    update_tuning(folder.file(), rows);
    EXPECT_EQ(read_tuning(folder.file()).rows, rows) << folder.content();
  }
}

TEST(TuningFiles, KeepWhatAUserAdded) {
  const Folder folder;
  const auto page = [&](const std::string& rows) {
    const std::string text = "\uFEFFRésultats, H100\n\n" + replaced(kHeader, "k,m,", "k,Note,m,") +
                             "# " + kLine + rows + "\n# The end";
    return replaced(replaced(text, ",", ";"), "\n", "\r\n");
  };
  const std::string typed = "Hopper, moe,bf16,mxfp4,fast,32,2.880,8192,\"Été,\nok\",16,16,64,,";
  update_tuning(folder.holding(page(typed + "4,1,2,gmem,1,more\n")),
                std::vector{changed(kRow, 32, 2), changed(kRow, 16, 8)});
  EXPECT_EQ(folder.content(),
            page(typed + "8,1,2,gmem,1,more\n" +
                 "hopper,moe,bf16,mxfp4,fast,32,2880,8192,,32,16,64,,2,1,2,gmem,1\n"));
}

TEST(TuningFiles, KeepTheirLinkAndMode) {
  const Folder folder;
  const std::string link = folder.file() + ".link";
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_read;
  fs::permissions(folder.holding(""), mode);
  fs::create_symlink(folder.file(), link);
  update_tuning(link, {&kRow, 1});
  EXPECT_EQ(folder.content(), kHeader + kLine);
  EXPECT_EQ(fs::status(folder.file()).permissions(), mode);
}

TEST(TuningFiles, LoseNothingToOtherWriters) {
  constexpr int kWriters = 6;
  constexpr int kRowsEach = 4;
  const Folder folder;
  std::vector<std::jthread> writers;
  writers.reserve(kWriters);
  for (int writer = 0; writer < kWriters; ++writer) {
    writers.emplace_back([&, writer] {
      update_tuning(folder.file(), {});
      for (int i = 0; i < kRowsEach; ++i) {
        update_tuning(folder.file(), std::vector{changed(kRow, 1 << (writer * kRowsEach + i), 1)});
      }
    });
  }
  writers.clear();
  EXPECT_EQ(read_tuning(folder.file()).rows.size(), kWriters * kRowsEach);
  EXPECT_EQ(folder.count(), 1);
}

TEST(TuningFiles, InAnotherEncodingAreNamedAndKept) {
  std::string utf16;
  for (const char c : kHeader + kLine) utf16 += {c, '\0'};
  const Folder folder;
  const std::string latin1 = "# \xE9t\xE9\n" + kHeader + kLine;
  for (const std::string& content : {"\xFF\xFE" + utf16, utf16, latin1}) {
    const std::string path = folder.holding(content);
    EXPECT_TRUE(fails_with([&] { read_tuning(path); }, {path, "save it as \"CSV UTF-8\""}));
    EXPECT_TRUE(fails_with([&] { update_tuning(path, {&kRow, 1}); }, {path, "UTF-8"}));
    EXPECT_EQ(folder.content(), content);
  }
}

TEST(TuningFiles, OfVersion1Open) {
  const fs::path path = fs::path(NYBL_STORED_DIR) / "c414ea8" / "tuning.csv";
  const auto key = [](DeviceType type, Operation operation, int experts, int n, int k, int m) {
    return TuningKey{type, operation, bf16, mxfp4, Precision::full, experts, n, k, m};
  };
  const std::vector<TuningRow> rows{
      {key(DeviceType::cpu, Operation::gemm, 1, 128, 256, 1), {256, 256, 256, 1}},
      {key(DeviceType::cpu, Operation::gemm, 1, 128, 256, 16), {}},
      {key(DeviceType::cpu, Operation::moe, 4, 64, 64, 16), {16, 64, 64, 1}},
      {key(DeviceType::cuda, Operation::gemm, 1, 5760, 2880, 16), {16, 64, 64, 2, Cluster{1, 1}}}};
  const TuningFile file = read_tuning(path);
  EXPECT_EQ(file.rows, rows);
  EXPECT_EQ(file.skipped, std::vector<std::string>{});
  const auto hopper_is_missing = [](const BackendInfo& b) {
    return b.name == "hopper" && !b.built;
  };
  EXPECT_EQ(std::ssize(load_tuning(path)), std::ranges::count_if(backends(), hopper_is_missing));
  clear_tuning();
}

TEST(TuningFiles, NameABadRowByItsLine) {
  const Folder folder;
  for (const auto& [line, reason] : {std::pair{replaced(kLine, "8192", "8.19E+03"), "k: "},
                                     {replaced(kLine, "8192", "8.000"), "k: "},
                                     {replaced(kLine, "8192", "81.5"), "k: "},
                                     {replaced(kLine, "8192", "-1"), "k: "},
                                     {replaced(kLine, "8192", "99999999999999999999"), "k: "},
                                     {replaced(kLine, "moe", "conv"), "operation: "},
                                     {replaced(kLine, "gmem,1", "gmem,2"), "version: "},
                                     {kLine.substr(0, 46), "version: "},
                                     {kLine, "line 3 already"}}) {
    const TuningFile file =
        read_tuning(folder.holding(std::string(kHeader).append("\r\n").append(kLine).append(line)));
    EXPECT_EQ(file.rows, std::vector{kRow});
    ASSERT_EQ(file.skipped.size(), 1) << line;
    EXPECT_TRUE(file.skipped[0].starts_with(folder.file() + ":4: " + reason)) << file.skipped[0];
  }
}

TEST(TuningFiles, ThatAreNoTableAreErrors) {
  const Folder folder;
  EXPECT_TRUE(fails_with([&] { read_tuning(folder.file()); }, {folder.file(), "No such file"}));
  EXPECT_TRUE(fails_with([&] { read_tuning(folder.holding("")); }, {folder.file(), "header"}));
  EXPECT_TRUE(fails_with([&] { read_tuning(folder.holding(replaced(kHeader, "split_k", "x"))); },
                         {":1: ", "column \"x\""}));
}

NYBL_ON_EVERY_DEVICE(Tuning);

/// The order of a sum shows in its bits, which tells the Config that a call took.
Bytes bits(Case& test, const Options& options) {
  EXPECT_TRUE(test.passes(options));
  return test.result();
}

void check_table_is_used(Case& test, const TuningKey& key) {
  const Bytes untuned = bits(test, {});
  const Bytes invariant = bits(test, {.batch_invariant = true});
  const Bytes whole = bits(test, {.config = {.split_k = 1}});
  const Folder folder;
  for (const int split : {2, 4}) {
    const TuningRow row{key, {.split_k = split}};
    const Bytes wanted = bits(test, {.config = row.config});
    ASSERT_TRUE(wanted != whole) << test.describe();
    write_tuning(folder.file(), {&row, 1});
    EXPECT_EQ(load_tuning(folder.file()), std::vector<std::string>{});
    EXPECT_TRUE(bits(test, {}) == wanted) << test.describe();
    EXPECT_TRUE(bits(test, {.config = {.split_k = 1}}) == whole) << test.describe();
    EXPECT_TRUE(bits(test, {.batch_invariant = true}) == invariant) << test.describe();
  }
  clear_tuning();
  EXPECT_TRUE(bits(test, {}) == untuned) << test.describe();
}

TEST_P(Tuning, SuppliesTheConfigThatTheCallerLeftOpen) {
  GemmCase dense(device(), {13, 64, 2048});
  GemmCase grouped(device(), {13, 64, 2048, {bf16}, {mxfp4}, std::vector{5, 13}});
  FeedForwardCase block(device(), {.m = 5, .d = 64, .h = 2048, .out = f32});
  for (Case* test : std::initializer_list<Case*>{&dense, &grouped, &block}) test->upload();
  EXPECT_EQ(tuning_key(dense.args()), (TuningKey{device().type, Operation::gemm, bf16, bf16,
                                                 Precision::full, 1, 64, 2048, 16}));
  check_table_is_used(dense, tuning_key(dense.args()));
  check_table_is_used(grouped, tuning_key(grouped.grouped_args()));
  check_table_is_used(block, tuning_key(block.args()));
}

TEST_P(Tuning, MayNameAConfigForEachProductOfALayer) {
  const Config small{.tile_m = 16, .tile_n = 64, .tile_k = 64};
  const Config large{.tile_m = 64, .tile_n = 64, .tile_k = 64};
  for (const std::optional<std::int64_t> experts : {std::optional<std::int64_t>(), {3}}) {
    const Folder folder;
    FeedForwardCase test(device(), {.m = 70, .d = 128, .h = 192, .experts = experts});
    test.upload();
    const auto tile_heights = [&](const Options& options) {
      std::vector<int> heights;
      for (const Step& step : test.explain(options)) {
        if (step.kernel == "gemm") heights.push_back(step.config.tile_m.value_or(0));
      }
      EXPECT_TRUE(test.passes(options));
      return heights;
    };
    EXPECT_EQ(tile_heights({.config = large, .down_config = small}), (std::vector{64, 16}));
    EXPECT_TRUE(
        fails_with([&] { test.explain({.down_config = Config{.tile_m = 7}}); }, {"down_config: "}));

    const TuningKey key = experts ? tuning_key(test.moe_args()) : tuning_key(test.args());
    std::vector<TuningRow> rows{{key, small}};
    for (const int down_height : {16, 64}) {
      write_tuning(folder.file(), rows);
      EXPECT_EQ(load_tuning(folder.file()), std::vector<std::string>{});
      EXPECT_EQ(tile_heights({}), (std::vector{16, down_height}));
      rows.push_back({down_key(key), large});
    }
  }
}

TEST_P(Tuning, HasRowsOfTheirOwnForScaledFormats) {
  for (const auto& [x, w] :
       {Pairing{bf16, fp8}, {kFp8Activations, fp8}, {f16, nvfp4}, {bf16, int4}}) {
    GemmCase test(device(), {13, 64, 2048, stored(x), stored(w, Storage::packed)});
    test.upload();
    const TuningRow row{tuning_key(test.args()), {.split_k = 2}};
    EXPECT_EQ(row.key, (TuningKey{device().type, Operation::gemm, x.dtype, w.dtype, Precision::full,
                                  1, 64, 2048, 16}));
    const Folder folder;
    write_tuning(folder.file(), {&row, 1});
    const std::string types = std::string(",gemm,") + name(x.dtype) + "," + name(w.dtype) + ",";
    EXPECT_NE(folder.content().find(types), std::string::npos) << folder.content();
    for (const int split : {2, 4}) {
      TuningRow other = changed(row, 16, 8);
      other.key.w = other.key.x = mxfp4;
      write_tuning(folder.file(), std::vector{other, changed(row, 16, split)});
      EXPECT_EQ(load_tuning(folder.file()), std::vector<std::string>{});
      EXPECT_TRUE(test.launches({.config = {.split_k = split}}));
      EXPECT_TRUE(test.passes());
    }
  }
}

TEST_P(Tuning, SkipsAConfigThatThisBuildLacks) {
  FeedForwardCase test(device(), {.m = 5, .d = 64, .h = 128, .experts = 3});
  test.upload();
  const TuningRow row{tuning_key(test.moe_args()), {.tile_m = 7}};
  EXPECT_EQ(row.key, (TuningKey{device().type, Operation::moe, bf16, bf16, Precision::full, 3, 128,
                                64, 16}));
  const Folder folder;
  write_tuning(folder.file(), {&row, 1});
  EXPECT_EQ(
      load_tuning(folder.file()),
      std::vector{folder.file() + ":2: this release has no Config(tile_m=7) for these operands"});
  EXPECT_TRUE(test.passes());
}

TEST_P(Tuning, MayChangeWhileOthersCall) {
  GemmCase test(device(), {4, 64, 256});
  test.upload();
  const Folder folder;
  const TuningRow row{tuning_key(test.args()), {.split_k = 2}};
  write_tuning(folder.file(), {&row, 1});
  const Scratch scratch(
      device(), std::max(test.workspace_size({}), test.workspace_size({.config = row.config})));
  const std::jthread loader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      load_tuning(folder.file());
      clear_tuning();
    }
  });
  for (int round = 0; round < 50; ++round) test.launch(scratch.context(), {});
  EXPECT_TRUE(test.is_right());
}

TEST(TuningEnvironment, NamesTheFileThatTheFirstCallReads) {
  // Only a new process has not yet read the variable.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto in_new_process = [] {
    bool right = false;
    {
      const Folder folder;
      setenv("NYBL_TUNING", folder.file().c_str(), 1);
      GemmCase test({}, {13, 64, 2048});
      test.upload();
      const bool complains =
          fails_with([&] { test.workspace_size({}); }, {"NYBL_TUNING", folder.file()});
      const TuningRow row{tuning_key(test.args()), {.split_k = 4}};
      write_tuning(folder.file(), {&row, 1});
      right = complains && bits(test, {}) == bits(test, {.config = row.config});
    }
    std::_Exit(right ? 0 : 1);
  };
  EXPECT_EXIT(in_new_process(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace nybl::test
