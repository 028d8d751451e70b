#include "common/base/proto_json.h"

#include <nlohmann/json.hpp>

#include "google/protobuf/json/json.h"

namespace ballast {
namespace {

std::string Print(const google::protobuf::Message& message, bool indented) {
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = indented;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  std::string json;
  // Only an Any or a time outside the calendar can fail, and our messages have neither.
  google::protobuf::json::MessageToJsonString(message, &json, options).IgnoreError();
  return json;
}

}  // namespace

std::string ToJson(const google::protobuf::Message& message) { return Print(message, false); }

std::string ToIndentedJson(const google::protobuf::Message& message) {
  return Print(message, true);
}

absl::Status FromJson(std::string_view json, google::protobuf::Message& message) {
  google::protobuf::json::ParseOptions options;
  options.ignore_unknown_fields = true;
  return google::protobuf::json::JsonStringToMessage(json, &message, options);
}

std::string AsUtf8(std::string_view bytes) {
  using nlohmann::json;
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace ballast
