#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                           \
  do {                                                        \
    if (absl::Status status_ = (expression); !status_.ok()) { \
      return status_;                                         \
    }                                                         \
  } while (false)

#define BALLAST_JOIN_(a, b) a##b
#define BALLAST_JOIN(a, b) BALLAST_JOIN_(a, b)

// Several statements, so that `target` can be a declaration.
#define ASSIGN_OR_RETURN(target, expression)                                                  \
  auto BALLAST_JOIN(result_, __LINE__) = (expression);                                        \
  if (!BALLAST_JOIN(result_, __LINE__).ok()) return BALLAST_JOIN(result_, __LINE__).status(); \
  target = *std::move(BALLAST_JOIN(result_, __LINE__))

namespace ballast {

// Something the user gave is wrong, and trying again will not help.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Keeps the code, and puts "`context`: " before the message.
inline absl::Status Within(std::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace ballast
