#pragma once

#include "common/storage/object_store.h"

namespace ballast {

// Objects as files. It writes only below a storage marker, so never beside storage that is away.
class FolderStore final : public ObjectStore {
 public:
  // With `confines`, it follows no link out of that folder. Jobs can make links there, and the
  // server can read files that they may not.
  explicit FolderStore(Path confines = {}) : confines_(std::move(confines)) {}

  absl::Status Put(const Path& address, int64_t bytes, const Source& source) override;
  absl::Status Get(const Path& address, int64_t offset, int64_t bytes, const Sink& sink) override;
  absl::StatusOr<Object> Stat(const Path& address) override;
  absl::StatusOr<std::vector<std::string>> Names(const Path& folder) override;
  absl::StatusOr<std::vector<Object>> Walk(const Path& folder) override;
  absl::Status Delete(const Path& address) override;
  absl::Status AbortUploads(const Path& folder, absl::Time before) override;

 private:
  // `path` need not exist. `address` is for the message.
  absl::Status Confine(const Path& path, const Path& address) const;

  Path confines_;
};

// One with no confines.
inline ObjectStore& LocalStore() {
  static FolderStore& store = *new FolderStore();
  return store;
}

}  // namespace ballast
