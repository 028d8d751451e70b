#include "common/storage/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include <sstream>

#include "google/protobuf/util/delimited_message_util.h"

namespace ballast {

std::string JournalEntry(const v1::RankReport& report) {
  std::ostringstream entry;
  google::protobuf::util::SerializeDelimitedToOstream(report, &entry);
  return entry.str();
}

absl::Status WriteJournal(const Path& path, int64_t offset, std::string_view entries) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_WRONLY | O_CREAT));
  if (lseek(file.fd(), offset, SEEK_SET) < 0) return Errno(path.native());
  RETURN_IF_ERROR(file.Write(entries));
  RETURN_IF_ERROR(file.Sync());
  return offset == 0 ? SyncFolder(path.parent_path()) : absl::OkStatus();
}

absl::Status ReadJournal(ObjectStore& store, const Path& path,
                         const std::function<void(const v1::RankReport&)>& visit) {
  const absl::StatusOr<std::string> entries = store.Read(path, INT32_MAX);
  if (!entries.ok())
    return absl::IsUnavailable(entries.status()) ? entries.status() : absl::OkStatus();
  google::protobuf::io::ArrayInputStream stream(entries->data(), static_cast<int>(entries->size()));
  for (v1::RankReport report;
       google::protobuf::util::ParseDelimitedFromZeroCopyStream(&report, &stream, nullptr);
       report.Clear()) {
    visit(report);
  }
  return absl::OkStatus();
}

}  // namespace ballast
