// Reads and writes safetensors files a piece at a time, with no LibTorch.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"
#include "common/storage/checksum.h"

namespace ballast {

inline constexpr int64_t kMaxSafetensorsHeaderBytes = 32 << 20;

// kOther is any type that a file may hold but that Ballast never reads.
enum class DType : uint8_t { kF32, kF16, kBF16, kU8, kOther };

int64_t SizeOf(DType type);
// From "fp32", "fp16" or "bf16".
DType DTypeOfPrecision(std::string_view precision);

using Shape = std::vector<int64_t>;
int64_t Elements(const Shape& shape);
std::string FormatShape(const Shape& shape);

struct TensorInfo {
  std::string name;
  DType type = DType::kF32;
  Shape shape;

  int64_t bytes() const { return Elements(shape) * SizeOf(type); }
};

// All that comes before the tensors' bytes, which follow in this order.
std::string SafetensorsHeader(const std::vector<TensorInfo>& tensors);

// Thread-safe once open. A malformed file is DATA_LOSS.
class SafetensorsReader {
 public:
  struct Entry : TensorInfo {
    // As the file spells it.
    std::string type_name;
    int64_t file_offset = 0;
  };

  static absl::StatusOr<SafetensorsReader> Open(const Path& path);

  const Path& path() const { return file_.path(); }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Null if absent.
  const Entry* Find(const std::string& name) const;
  // Copies `count` elements of the flattened tensor, from element `begin`.
  absl::Status Read(const Entry& entry, int64_t begin, int64_t count, void* out) const;

 private:
  explicit SafetensorsReader(File file) : file_(std::move(file)) {}

  File file_;
  std::map<std::string, Entry> entries_;
};

// Append the tensors' bytes in the order given to Create, then Finish.
class SafetensorsWriter {
 public:
  // The file must not exist.
  static absl::StatusOr<SafetensorsWriter> Create(const Path& path,
                                                  const std::vector<TensorInfo>& tensors);

  absl::Status Append(const void* data, int64_t bytes);
  // Syncs the file. The record's path is the file's own name.
  absl::StatusOr<v1::FileRecord> Finish();

 private:
  explicit SafetensorsWriter(RecordingWriter file) : file_(std::move(file)) {}

  RecordingWriter file_;
  int64_t promised_bytes_ = 0;
};

}  // namespace ballast
