#include <unistd.h>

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
  std::ptrdiff_t count() const { return std::distance(fs::directory_iterator(path_), {}); }

 private:
  fs::path path_ = fs::temp_directory_path() / ("nybl-tuning-" + std::to_string(getpid()));
};

TEST(TuningFiles, AreWrittenAsPlainCsv) {
  const Folder folder;
  write_tuning(folder.holding("old"), {&kRow, 1});
  std::ifstream file(folder.file());
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), kHeader + kLine);
  EXPECT_EQ(folder.count(), 1);
}

TEST(TuningFiles, AreKeptWhenWritingFails) {
  const Folder folder;
  const std::string path = folder.holding(kHeader + kLine);
  TuningRow bad = kRow;
  bad.key.m = 3;
  EXPECT_TRUE(fails_with([&] { write_tuning(path, {&bad, 1}); }, {"rows[0]: m: ", "power of two"}));
  EXPECT_TRUE(fails_with([&] { write_tuning(path + "/below", {}); }, {"write_tuning: ", "/below"}));
  EXPECT_EQ(read_tuning(path).rows, std::vector{kRow});
  EXPECT_EQ(folder.count(), 1);
}

TEST(TuningFiles, SurviveSpreadsheets) {
  const std::string plain = kHeader + kLine;
  const std::string semicolons = replaced(plain, ",", ";");
  std::string utf16 = "\xFF\xFE";
  for (const char c : replaced(plain, ",", "\t")) utf16 += {c, '\0'};
  const Folder folder;
  const std::vector<std::string> variants{
      plain,
      utf16,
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
  }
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
