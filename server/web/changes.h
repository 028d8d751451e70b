// What the web page posts.
#pragma once

#include "server/web/json_api.h"
#include "server/web/services.h"

namespace ballast {

// `path` is what follows /api/, and `caller` has the right to submit.
absl::StatusOr<Answer> AnswerChange(const Services& services, const v1::Token& caller,
                                    std::string_view path, std::string_view body);

}  // namespace ballast
