#include "worker/trainer/data/micro_batch.h"

namespace ballast {

MicroBatch MakeMicroBatch(std::span<const TokenFile::Row> rows, at::Device device) {
  MicroBatch batch;
  if (rows.empty()) return batch;
  std::array<std::vector<int64_t>, 5> lists;
  auto& [ids, positions, places, targets, starts] = lists;
  starts.push_back(0);
  for (const TokenFile::Row& row : rows) {
    for (int64_t i = 0; i < std::ssize(row.ids); ++i) {
      positions.push_back(i);
      if (i == 0 || row.labels[i] == kIgnoredLabel) continue;
      places.push_back(starts.back() + i - 1);
      targets.push_back(row.labels[i]);
    }
    ids.insert(ids.end(), row.ids.begin(), row.ids.end());
    starts.push_back(std::ssize(ids));
    batch.rows.lengths.push_back(std::ssize(row.ids));
  }

  // One copy, and from pinned memory, since any other waits for all that the GPU has queued.
  std::vector<int64_t> all;
  std::vector<int64_t> sizes;
  for (const std::vector<int64_t>& list : lists) {
    all.insert(all.end(), list.begin(), list.end());
    sizes.push_back(std::ssize(list));
  }
  at::Tensor copy = at::tensor(all, at::kLong);
  if (!device.is_cpu()) copy = copy.pin_memory().to(device, at::kLong, /*non_blocking=*/true);
  const std::vector<at::Tensor> parts = copy.split_with_sizes(sizes);
  batch.ids = parts[0];
  batch.positions = parts[1];
  batch.places = parts[2];
  batch.targets = parts[3];
  batch.rows.starts = parts[4].to(at::kInt);
  return batch;
}

}  // namespace ballast
