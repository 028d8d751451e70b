// Seeded properties of the readers that Ballast wrote itself.
#include <random>

#include "tests/support.h"
#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/data/token_file.h"

namespace ballast {
namespace {

class Readers : public testing::Test {
 protected:
  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  std::string Noise(int64_t bytes) {
    std::string noise(bytes, '\0');
    for (char& byte : noise) byte = static_cast<char>(random_());
    return noise;
  }
  static v1::FileRecord Write(const Path& path, const std::vector<TensorInfo>& tensors,
                              std::string_view data) {
    SafetensorsWriter writer = SafetensorsWriter::Create(path, tensors).value();
    EXPECT_EQ(ErrorOf(writer.Append(data.data(), std::ssize(data))), "");
    return writer.Finish().value();
  }
  template <typename Value>
  static std::string_view Bytes(const std::vector<Value>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
  }

  std::mt19937 random_{3};
  Scratch scratch_;
};

TEST_F(Readers, SafetensorsReadBackWhatWasWrittenAndNoShorterFile) {
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<TensorInfo> tensors;
    std::string data;
    for (int64_t i = 0, count = 1 + Below(5); i < count; ++i) {
      TensorInfo& tensor = tensors.emplace_back(absl::StrCat("t\"", Below(99), "/é", i),
                                                static_cast<DType>(Below(4)));
      for (int64_t axes = Below(4); axes > 0; --axes) tensor.shape.push_back(Below(5));
      data += Noise(Elements(tensor.shape) * SizeOf(tensor.type));
    }
    const Path path = scratch_ / absl::StrCat(trial);
    ASSERT_EQ(ErrorOf(VerifyFile(scratch_ / "", Write(path, tensors, data))), "");

    const SafetensorsReader reader = SafetensorsReader::Open(path).value();
    std::string read;
    for (const TensorInfo& tensor : tensors) {
      const SafetensorsReader::Entry& entry = reader.entries().at(tensor.name);
      ASSERT_EQ(entry.shape, tensor.shape);
      std::string values(Elements(entry.shape) * SizeOf(entry.type), '\0');
      ASSERT_EQ(ErrorOf(reader.Read(entry, 0, Elements(entry.shape), values.data())), "");
      ASSERT_FALSE(reader.Read(entry, 1, Elements(entry.shape), values.data()).ok());
      read += values;
    }
    ASSERT_EQ(read, data);
    std::filesystem::resize_file(path,
                                 Below(static_cast<int64_t>(std::filesystem::file_size(path))));
    ASSERT_TRUE(absl::IsDataLoss(SafetensorsReader::Open(path).status())) << "trial " << trial;
  }
}

TEST_F(Readers, SafetensorsEntriesThatLieAreRefused) {
  for (const std::string entry :
       {R"({"dtype":"F32","shape":[3],"data_offsets":[0,8]})",
        R"({"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]})",
        R"({"dtype":"U8","shape":[-8],"data_offsets":[8,0]})",
        R"({"dtype":"U8","shape":[8],"data_offsets":[18446744073709551608,0]})",
        R"({"dtype":7,"shape":[8],"data_offsets":[0,8]})", "[]"}) {
    const std::string header = absl::StrCat(R"({"x":)", entry, "}");
    const std::string file = absl::StrCat(Bytes(std::vector{std::ssize(header)}), header, Noise(8));
    EXPECT_THAT(ErrorOf(SafetensorsReader::Open(scratch_.Write("f", file))), HasSubstr("tensor x"))
        << entry;
  }
}

TEST_F(Readers, AManifestIsExactAndNoticesAnyChangedBit) {
  auto manifest =
      Proto<v1::Manifest>("files { path: 'a' checksum: 'xxh3:1' } spec { name: 'xxh3:2' }");
  for (int trial = 0; trial < 300; ++trial) {
    const double scale =
        std::ldexp(std::generate_canonical<double, 53>(random_), static_cast<int>(Below(128) - 64));
    manifest.mutable_state()->mutable_scaler()->set_scale(scale);
    manifest.mutable_state()->set_rows_seen((int64_t{1} << 60) + trial);
    std::string text = EncodeManifest(manifest);
    ASSERT_EQ(DecodeManifest(text).value().state().SerializeAsString(),
              manifest.state().SerializeAsString());
    ASSERT_TRUE(absl::IsDataLoss(DecodeManifest(text.substr(0, Below(std::ssize(text)))).status()));
    char& byte = text[Below(std::ssize(text))];
    byte = static_cast<char>(byte ^ (1 << Below(8)));
    ASSERT_TRUE(absl::IsDataLoss(DecodeManifest(text).status())) << text;
  }
}

TEST_F(Readers, ALaterFormatAsksForAnUpgradeAndIsNotCalledDamage) {
  std::string text = R"({"format_version": 2, "checksum": "xxh3:0000000000000000", "files": 7})";
  text.replace(text.find("xxh3:"), 21, Checksum(text));
  EXPECT_THAT(ErrorOf(DecodeManifest(text)), HasSubstr("Upgrade"));
  EXPECT_TRUE(absl::IsInvalidArgument(DecodeManifest(text).status()));
}

TEST_F(Readers, AnyRangeOfACheckpointReadsTheSameHoweverItWasSharded) {
  const std::string whole = Noise(400);
  for (int trial = 0; trial < 15; ++trial) {
    const Path folder = scratch_ / absl::StrCat(trial);
    ASSERT_TRUE(MakeFolders(folder).ok());
    v1::Manifest manifest;
    for (int64_t done = 0; done < 100;) {
      const int64_t count = std::min(100 - done, Below(3) * Below(30));
      *manifest.add_files() = Write(folder / absl::StrCat(manifest.files_size()),
                                    {{.name = count > 0 ? "w" : "other", .shape = {count}}},
                                    whole.substr(4 * done, 4 * count));
      done += count;
    }
    ASSERT_TRUE(PublishFile(folder / kManifestName, EncodeManifest(manifest)).ok());
    const CheckpointReader reader = CheckpointReader::Open(folder).value();
    for (int64_t begin = 0; begin < 100; ++begin) {
      const int64_t count = 1 + Below(100 - begin);
      std::string read(4 * (101 - begin), '\0');
      ASSERT_EQ(ErrorOf(reader.Read("w", DType::kF32, begin, count, read.data())), "");
      ASSERT_EQ(read.substr(0, 4 * count), whole.substr(4 * begin, 4 * count));
      ASSERT_FALSE(reader.Read("w", DType::kF32, begin, 101 - begin, read.data()).ok());
      ASSERT_FALSE(reader.Read("w", DType::kU8, begin, 1, read.data()).ok());
    }
  }
}

TEST_F(Readers, ATokenFileGivesItsRowsOrAnErrorButNeverAnIdOutOfRange) {
  auto set = Proto<v1::TokenSet>(
      "format_version: 1 has_labels: true rows: 1 longest_row: 20 largest_id: 49");
  set.set_path(scratch_ / "t");
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int32_t> ids(40);
    for (int32_t& id : ids) id = static_cast<int32_t>(Below(50));
    std::vector<int32_t> labels = ids;
    std::vector<int64_t> row = {Below(20), 3 + Below(18), 0};
    labels[row[0] + 1] = kIgnoredLabel;
    row[2] = row[1] - 2;
    const std::vector<int32_t> expected(labels.begin() + row[0], labels.begin() + row[0] + row[1]);

    const int64_t fault = trial % 6;
    const int64_t inside = row[0] + Below(row[1]);
    if (fault == 1) ids[inside] = Below(2) == 0 ? 50 : -1;
    if (fault == 2) labels[inside] = Below(2) == 0 ? 50 : -1;
    if (fault == 3) row[Below(3)] += (Below(2) == 0 ? 1 : -1) * (int64_t{1} << (6 + Below(57)));
    if (fault == 4) ++row[2];
    if (fault == 5) labels.pop_back();
    scratch_.Write("t.ids", Bytes(ids));
    scratch_.Write("t.labels", Bytes(labels));
    scratch_.Write("t.rows", Bytes(row));
    const auto read = [&]() -> absl::StatusOr<TokenFile::Row> {
      ASSIGN_OR_RETURN(const TokenFile file, TokenFile::Open(set));
      ASSIGN_OR_RETURN(const TokenFile::Extent extent, file.Locate(0));
      return file.Read(extent);
    }();
    if (fault == 0) {
      ASSERT_EQ(read.value().labels, expected);
    } else {
      ASSERT_THAT(ErrorOf(read), HasSubstr("is damaged")) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace ballast
