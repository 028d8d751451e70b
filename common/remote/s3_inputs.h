#pragma once

#include "common/remote/inputs.h"
#include "common/storage/object_store.h"

namespace ballast {

// Downloads what an s3:// address in a spec names, to `to`/BUCKET/KEY, and points the field there.
// `make_room` is first told how many bytes that is. INVALID_ARGUMENT names a field that matches
// nothing.
absl::Status FetchS3Input(ObjectStore& store, const InputField& field, const Path& to,
                          const std::function<absl::Status(int64_t)>& make_room,
                          const Meter& meter);

}  // namespace ballast
