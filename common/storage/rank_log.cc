#include "common/storage/rank_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "common/storage/job_folder.h"

namespace ballast {
namespace {

Path PartOf(const Path& log, int64_t number) {
  return number == 0 ? log : Path(absl::StrCat(log.native(), ".", number));
}

// Their sizes, by the offset at which each begins.
absl::StatusOr<std::map<int64_t, int64_t>> FindParts(ObjectStore& store, const Path& log,
                                                     int64_t part_bytes) {
  std::map<int64_t, int64_t> parts;
  const absl::StatusOr<ObjectStore::Object> first = store.Stat(log);
  if (absl::IsNotFound(first.status())) return parts;
  RETURN_IF_ERROR(first.status());
  parts[0] = first->bytes;
  if (first->bytes != part_bytes) return parts;
  for (const auto& [number, path] :
       NumberedFoldersIn(store, log.parent_path(), log.filename().native() + ".")) {
    const absl::StatusOr<ObjectStore::Object> part = store.Stat(path);
    if (part.ok() && number > 0) parts[number * part_bytes] = part->bytes;
  }
  return parts;
}

}  // namespace

void LogWriter::Write(std::string_view data) {
  while (!data.empty()) {
    if (!part_) {
      const int64_t number = written_ / part_bytes_;
      if (number > 2) unlink(PartOf(log_, number - 2).c_str());
      absl::StatusOr<File> opened = File::Open(PartOf(log_, number), O_WRONLY | O_CREAT);
      if (!opened.ok()) return;
      part_ = *std::move(opened);
    }
    const int64_t room = part_bytes_ - (written_ % part_bytes_);
    const std::string_view fitting = data.substr(0, room);
    const ssize_t put = write(part_->fd(), fitting.data(), fitting.size());
    if (put <= 0) return;
    data.remove_prefix(put);
    written_ += put;
    if (put == room) part_.reset();
  }
}

absl::StatusOr<LogPiece> ReadLogPiece(ObjectStore& store, const Path& log,
                                      std::optional<int64_t> offset, int64_t limit,
                                      int64_t part_bytes) {
  ASSIGN_OR_RETURN(const auto parts, FindParts(store, log, part_bytes));
  const int64_t end = parts.empty() ? 0 : parts.rbegin()->first + parts.rbegin()->second;
  LogPiece piece{.offset = offset.value_or(std::max<int64_t>(0, end - limit)), .data = {}};
  for (const auto& [begin, bytes] : parts) {
    if (piece.data.empty()) piece.offset = std::max(piece.offset, begin);
    const int64_t next = piece.offset + std::ssize(piece.data);
    if (next < begin) break;
    const int64_t wanted = std::min(begin + bytes - next, limit - std::ssize(piece.data));
    if (wanted <= 0) continue;
    const absl::Status read = store.Get(PartOf(log, begin / part_bytes), next - begin, wanted,
                                        [&](std::string_view more) {
                                          piece.data += more;
                                          return absl::OkStatus();
                                        });
    // The writer may have moved on.
    if (!absl::IsNotFound(read)) RETURN_IF_ERROR(read);
  }
  return piece;
}

}  // namespace ballast
