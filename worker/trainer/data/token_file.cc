#include "worker/trainer/data/token_file.h"

#include <fcntl.h>

#include <algorithm>

namespace ballast {
namespace {

constexpr int64_t kTokenBytes = sizeof(int32_t);
constexpr int64_t kExtentBytes = sizeof(TokenFile::Extent);

absl::Status Damaged(const v1::TokenSet& set, std::string_view why) {
  return Invalid(
      "The prepared data ", set.path(), " is damaged: ", why,
      ". Delete the folder of that name in the storage's cache/, and submit the job again.");
}

absl::StatusOr<File> OpenPart(const v1::TokenSet& set, const char* suffix) {
  absl::StatusOr<File> file = File::Open(set.path() + suffix, O_RDONLY);
  if (!absl::IsNotFound(file.status())) return file;
  const absl::Status missing = Missing(set.path() + suffix);
  return absl::IsDataLoss(missing) ? Damaged(set, absl::StrCat(suffix, " is missing")) : missing;
}

}  // namespace

absl::StatusOr<TokenFile> TokenFile::Open(const v1::TokenSet& set) {
  if (set.format_version() != kTokenFormatVersion) {
    return Invalid(set.path(), " has token format ", set.format_version(),
                   ", and this release reads ", kTokenFormatVersion, ".");
  }
  ASSIGN_OR_RETURN(File rows, OpenPart(set, ".rows"));
  ASSIGN_OR_RETURN(File ids, OpenPart(set, ".ids"));
  TokenFile file(set, std::move(rows), std::move(ids));
  if (set.rows() < 1 || file.rows_.size() % kExtentBytes != 0 ||
      file.rows_.size() / kExtentBytes != set.rows()) {
    return Damaged(set, absl::StrCat("it does not have ", set.rows(), " rows"));
  }
  if (set.has_labels()) {
    ASSIGN_OR_RETURN(file.labels_, OpenPart(set, ".labels"));
    if (file.labels_->size() != file.ids_.size()) {
      return Damaged(set, "its ids and labels differ in length");
    }
  }
  return file;
}

absl::StatusOr<TokenFile::Extent> TokenFile::Locate(int64_t row) const {
  Extent extent;
  RETURN_IF_ERROR(rows_.ReadAt(row * kExtentBytes, kExtentBytes, &extent));
  if (extent.length < 2 || extent.length > set_.longest_row() || extent.start < 0 ||
      extent.start > (ids_.size() / kTokenBytes) - extent.length || extent.targets < 1 ||
      extent.targets >= extent.length) {
    return Damaged(set_, absl::StrCat("row ", row, " is out of bounds"));
  }
  return extent;
}

absl::StatusOr<TokenFile::Row> TokenFile::Read(const Extent& extent) const {
  const int64_t offset = extent.start * kTokenBytes;
  const int64_t bytes = extent.length * kTokenBytes;
  Row row;
  row.ids.resize(extent.length);
  RETURN_IF_ERROR(ids_.ReadAt(offset, bytes, row.ids.data()));
  row.labels = row.ids;
  if (labels_) RETURN_IF_ERROR(labels_->ReadAt(offset, bytes, row.labels.data()));

  const auto is_token = [&](int32_t id) { return id >= 0 && id <= set_.largest_id(); };
  const auto is_label = [&](int32_t id) { return id == kIgnoredLabel || is_token(id); };
  if (!std::ranges::all_of(row.ids, is_token) || !std::ranges::all_of(row.labels, is_label) ||
      std::count_if(row.labels.begin() + 1, row.labels.end(), is_token) != extent.targets) {
    return Damaged(set_, absl::StrCat("the row at token ", extent.start, " has changed"));
  }
  return row;
}

}  // namespace ballast
