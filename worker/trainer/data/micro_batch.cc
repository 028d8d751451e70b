#include "worker/trainer/data/micro_batch.h"

#include <algorithm>

namespace ballast {

absl::StatusOr<MicroBatch> LoadMicroBatch(const TokenFile& file,
                                          std::span<const TokenFile::Extent> rows,
                                          at::Device device) {
  if (rows.empty()) return MicroBatch();
  const int64_t length = std::ranges::max(rows, {}, &TokenFile::Extent::length).length;
  std::vector<int64_t> ids;
  std::vector<int64_t> places;
  std::vector<int64_t> targets;
  for (const TokenFile::Extent& extent : rows) {
    ASSIGN_OR_RETURN(const TokenFile::Row row, file.Read(extent));
    const int64_t start = std::ssize(ids);
    for (int64_t i = 1; i < extent.length; ++i) {
      if (row.labels[i] == kIgnoredLabel) continue;
      places.push_back(start + i - 1);
      targets.push_back(row.labels[i]);
    }
    ids.insert(ids.end(), row.ids.begin(), row.ids.end());
    ids.resize(start + length, row.ids.back());
  }
  const auto on_device = [&](const std::vector<int64_t>& values) {
    return at::tensor(values, at::kLong).to(device);
  };
  return MicroBatch{.ids = on_device(ids).view({-1, length}),
                    .places = on_device(places),
                    .targets = on_device(targets)};
}

}  // namespace ballast
