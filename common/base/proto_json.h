// Protobuf messages as JSON, with the field names of the .proto files.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace ballast {

// One line, with default values included.
std::string ToJson(const google::protobuf::Message& message);
std::string ToIndentedJson(const google::protobuf::Message& message);

// Unknown fields are ignored, so that a newer writer can add some.
absl::Status FromJson(std::string_view json, google::protobuf::Message& message);

// Replaces what is not UTF-8, which a protobuf string may not hold.
std::string AsUtf8(std::string_view bytes);

}  // namespace ballast
