#pragma once

#include <map>
#include <set>

#include "common/storage/object_store.h"

namespace ballast {

// Keeps a folder in the store like one on this node. Files go up in the order in which they were
// written, and deletions last, so the store holds what a disk would after a crash a little
// earlier. Only regular files' names and bytes are kept. For one thread at a time.
class Mirror {
 public:
  // With `only`, just the files at the top whose names hold that.
  Mirror(ObjectStore& store, Path local, Path address, std::string only = "")
      : store_(&store),
        local_(std::move(local)),
        address_(std::move(address)),
        only_(std::move(only)) {}

  // In place of what is here. `make_room` is first told how many bytes that is.
  absl::Status Download(const std::function<absl::Status(int64_t)>& make_room, const Meter& meter);
  // That file is uploaded only if it changes.
  void Skip(const std::string& path);
  // Unless it is the `last`, a file that is still being written may be put off.
  absl::Status Upload(bool last, const Meter& meter);

 private:
  struct Known {
    int64_t bytes = -1;
    absl::Time modified;
    // On the steady clock.
    absl::Time uploaded;
  };

  absl::StatusOr<std::vector<ObjectStore::Object>> List() const;

  ObjectStore* store_;
  Path local_;
  Path address_;
  std::string only_;
  std::map<std::string, Known> known_;
  // They were gone at the last look.
  std::set<std::string> missed_;
};

}  // namespace ballast
