#include "server/core/readers.h"

#include "absl/cleanup/cleanup.h"
#include "common/base/log.h"
#include "server/store/database.h"

namespace ballast {

absl::Status DatabaseFailed(const SQLite::Exception& error) {
  Log("The database failed: ", error.what());
  return absl::UnavailableError(absl::StrCat("The server's database failed: ", error.what(), "."));
}

absl::Status Readers::Open() {
  constexpr int kConnections = 8;
  const std::scoped_lock lock(mutex_);
  while (idle_.size() < kConnections) {
    ASSIGN_OR_RETURN(auto connection, OpenReader(database_));
    idle_.push_back(std::make_unique<Store>(std::move(connection)));
  }
  return absl::OkStatus();
}

absl::Status Readers::Read(const std::function<absl::Status(Store&)>& query) {
  std::unique_ptr<Store> store;
  {
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return !idle_.empty(); });
    store = std::move(idle_.back());
    idle_.pop_back();
  }
  const absl::Cleanup give_back = [&] {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(store));
    freed_.notify_one();
  };
  if (!store) {
    ASSIGN_OR_RETURN(auto connection, OpenReader(database_));
    store = std::make_unique<Store>(std::move(connection));
  }
  try {
    const SQLite::Transaction view(store->database());
    return query(*store);
  } catch (const SQLite::Exception& error) {
    store.reset();  // A statement may have been left open on it.
    return DatabaseFailed(error);
  }
}

}  // namespace ballast
