#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "ballast/v1/records.pb.h"

namespace ballast {

// A common card by its name, however that is spelled; or a recent one by its size, as "24GiB".
absl::StatusOr<v1::Gpu> FindCard(std::string_view name);

}  // namespace ballast
