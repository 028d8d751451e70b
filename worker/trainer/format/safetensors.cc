#include "worker/trainer/format/safetensors.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "common/base/units.h"

namespace ballast {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "The file formats are little-endian.");

// Indexed by DType.
constexpr std::array<std::string_view, 4> kTypeNames = {"F32", "F16", "BF16", "U8"};
constexpr int64_t kLengthBytes = sizeof(uint64_t);

std::optional<Shape> Counts(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape counts;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) return std::nullopt;
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

std::optional<SafetensorsReader::Entry> ParseEntry(const json& value, int64_t data_start,
                                                   int64_t file_bytes) {
  const std::optional<Shape> shape = Counts(value, "shape");
  const std::optional<Shape> offsets = Counts(value, "data_offsets");
  if (!shape || !offsets || offsets->size() != 2 || !value.contains("dtype") ||
      !value["dtype"].is_string()) {
    return std::nullopt;
  }
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (begin > end || end > file_bytes - data_start) return std::nullopt;

  SafetensorsReader::Entry entry;
  entry.type_name = value["dtype"];
  entry.type =
      static_cast<DType>(std::ranges::find(kTypeNames, entry.type_name) - kTypeNames.begin());
  entry.shape = *shape;
  entry.file_offset = data_start + begin;
  int64_t bytes = SizeOf(entry.type);
  for (const int64_t extent : entry.shape) {
    if (__builtin_mul_overflow(bytes, extent, &bytes)) return std::nullopt;
  }
  if (entry.type != DType::kOther && bytes != end - begin) return std::nullopt;
  return entry;
}

}  // namespace

int64_t SizeOf(DType type) {
  if (type == DType::kF32) return 4;
  return type == DType::kF16 || type == DType::kBF16 ? 2 : 1;
}

DType DTypeOfPrecision(std::string_view precision) {
  if (precision == "fp32") return DType::kF32;
  return precision == "fp16" ? DType::kF16 : DType::kBF16;
}

int64_t Elements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

std::string FormatShape(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

absl::StatusOr<SafetensorsReader> SafetensorsReader::Open(const Path& path) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY));
  const auto malformed = [&](std::string_view why) {
    return absl::DataLossError(
        absl::StrCat(path.native(), " is not a whole safetensors file: ", why, "."));
  };
  uint64_t length = 0;
  RETURN_IF_ERROR(file.ReadAt(0, kLengthBytes, &length));
  if (length > kMaxSafetensorsHeaderBytes) {
    // What `git clone` leaves in place of the weights when Git LFS is not installed.
    if (file.ReadUpTo(0, 64).value_or("").starts_with("version https://git-lfs")) {
      return malformed("it is a Git LFS pointer; run `git lfs pull`");
    }
    return malformed(absl::StrCat("its header is larger than the limit of ",
                                  FormatBytes(kMaxSafetensorsHeaderBytes)));
  }
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  if (data_start > file.size()) return malformed("it is cut short");
  ASSIGN_OR_RETURN(const std::string text, file.ReadUpTo(kLengthBytes, data_start - kLengthBytes));
  const json header = json::parse(text, nullptr, false);
  if (!header.is_object()) return malformed("its header is not a JSON object");

  SafetensorsReader reader(std::move(file));
  for (const auto& [name, value] : header.items()) {
    if (name == "__metadata__") continue;
    std::optional<Entry> entry = ParseEntry(value, data_start, reader.file_.size());
    if (!entry) return malformed(absl::StrCat("the tensor ", name, " is cut short or malformed"));
    entry->name = name;
    reader.entries_.emplace(name, *std::move(entry));
  }
  return reader;
}

const SafetensorsReader::Entry* SafetensorsReader::Find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

absl::Status SafetensorsReader::Read(const Entry& entry, int64_t begin, int64_t count,
                                     void* out) const {
  if (entry.type == DType::kOther || begin < 0 || count < 0 ||
      count > Elements(entry.shape) - begin) {
    return absl::DataLossError(absl::StrCat(path().native(), ": cannot read ", count,
                                            " elements of ", entry.name, " from ", begin, "."));
  }
  const int64_t size = SizeOf(entry.type);
  return file_.ReadAt(entry.file_offset + (begin * size), count * size, out);
}

std::string SafetensorsHeader(const std::vector<TensorInfo>& tensors) {
  json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const TensorInfo& tensor : tensors) {
    header[tensor.name] = {{"dtype", kTypeNames.at(static_cast<size_t>(tensor.type))},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  // Readers that map the file want the data aligned.
  text.resize(CeilDiv(std::ssize(text), kLengthBytes) * kLengthBytes, ' ');
  const int64_t length = std::ssize(text);
  return text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
}

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Create(
    const Path& path, const std::vector<TensorInfo>& tensors) {
  ASSIGN_OR_RETURN(RecordingWriter file, RecordingWriter::Create(path));
  RETURN_IF_ERROR(file.Append(SafetensorsHeader(tensors)));
  SafetensorsWriter writer(std::move(file));
  writer.promised_bytes_ = writer.file_.bytes();
  for (const TensorInfo& tensor : tensors) writer.promised_bytes_ += tensor.bytes();
  return writer;
}

absl::Status SafetensorsWriter::Append(const void* data, int64_t bytes) {
  return file_.Append(std::string_view(static_cast<const char*>(data), bytes));
}

absl::StatusOr<v1::FileRecord> SafetensorsWriter::Finish() {
  if (file_.bytes() == promised_bytes_) return file_.Finish();
  return absl::InternalError(absl::StrCat(file_.path().native(), " got ", file_.bytes(),
                                          " bytes, but its header says ", promised_bytes_, "."));
}

}  // namespace ballast
