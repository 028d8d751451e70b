// libFuzzer entry for the readers of safetensors, manifests and token files.
// BALLAST_FUZZ names which; tools/fuzz.py runs it.
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "worker/trainer/checkpoint/reader.h"
#include "worker/trainer/data/token_file.h"

namespace ballast {
namespace {

void Require(bool holds) {
  if (!holds) std::abort();
}

// In the current folder, which is the fuzzer's own.
Path Put(const char* name, std::string_view content) {
  std::ofstream(name, std::ios::binary) << content;
  return name;
}

void FuzzSafetensors(std::string_view input) {
  // Half of the inputs get a true length, or few would get as far as their header.
  std::string file(input);
  if (const size_t end = input.find('\0'); input.starts_with('{')) {
    const uint64_t length = std::min(end, input.size());
    file.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  }
  const absl::StatusOr<SafetensorsReader> reader = SafetensorsReader::Open(Put("tensors", file));
  if (!reader.ok()) return;
  for (const auto& [name, entry] : reader->entries()) {
    if (entry.type == DType::kOther) continue;
    std::vector<char> values(Elements(entry.shape) * SizeOf(entry.type));
    Require(reader->Read(entry, 0, Elements(entry.shape), values.data()).ok());
  }
}

void FuzzManifest(std::string_view input) {
  DecodeManifest(std::string(input)).IgnoreError();
  // Again with a true checksum, to reach the parser behind it.
  constexpr std::string_view kBlank = "xxh3:0000000000000000";
  std::string text = absl::StrCat(R"({"checksum":")", kBlank, R"(",)", input);
  text.replace(text.find(kBlank), kBlank.size(), Checksum(text));
  const absl::StatusOr<v1::Manifest> manifest = DecodeManifest(text);
  if (!manifest.ok()) return;
  const absl::StatusOr<v1::Manifest> again = DecodeManifest(EncodeManifest(*manifest));
  Require(again.ok() && again->state().step() == manifest->state().step());
}

void FuzzTokens(std::string_view input) {
  constexpr size_t kRowsBytes = 2 * sizeof(TokenFile::Extent);
  if (input.size() < kRowsBytes) return;
  const std::string_view tokens = input.substr(kRowsBytes);
  v1::TokenSet set;
  set.set_path("tokens");
  set.set_format_version(kTokenFormatVersion);
  set.set_has_labels(tokens.size() % 2 == 0);
  set.set_rows(2);
  set.set_longest_row(16);
  set.set_largest_id(300);
  Put("tokens.rows", input.substr(0, kRowsBytes));
  Put("tokens.ids", tokens.substr(0, tokens.size() / 2));
  Put("tokens.labels", tokens.substr(tokens.size() / 2));
  const absl::StatusOr<TokenFile> file = TokenFile::Open(set);
  for (int64_t index = 0; file.ok() && index < set.rows(); ++index) {
    const absl::StatusOr<TokenFile::Extent> extent = file->Locate(index);
    if (!extent.ok()) continue;
    const absl::StatusOr<TokenFile::Row> row = file->Read(*extent);
    if (!row.ok()) continue;
    Require(std::ssize(row->ids) <= set.longest_row() && row->ids.size() == row->labels.size());
    Require(std::ranges::min(row->ids) >= 0 && std::ranges::max(row->ids) <= set.largest_id());
  }
}

}  // namespace
}  // namespace ballast

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const kChoice = std::getenv("BALLAST_FUZZ");
  const std::string_view reader = kChoice == nullptr ? "" : kChoice;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (reader == "safetensors") ballast::FuzzSafetensors(input);
  if (reader == "manifest") ballast::FuzzManifest(input);
  if (reader == "tokens") ballast::FuzzTokens(input);
  return 0;
}
