#include "common/job_file/yaml_reader.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <cmath>
#include <limits>
#include <ranges>
#include <regex>
#include <set>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/proto_json.h"
#include "common/base/status.h"
#include "common/base/suggest.h"
#include "common/base/units.h"
#include "common/job/spec.h"
#include "common/job_file/foreign_names.h"
#include "common/job_file/yaml_text.h"

namespace ballast {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

constexpr size_t kMostEntries = 2000;
constexpr size_t kMostErrors = 20;

std::string Join(std::string_view path, std::string_view key) {
  return absl::StrCat(path, path.empty() ? "" : ".", key);
}

// The path of a field called `key` anywhere in `type`, or nothing.
std::string FindAnywhere(const Descriptor& type, const std::string& key, const std::string& path) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    std::string found = Join(path, field.name());
    if (field.name() == key) return found;
    if (field.message_type() == nullptr || field.is_map() || found == "sweep") continue;
    found = FindAnywhere(*field.message_type(), key, found);
    if (!found.empty()) return found;
  }
  return "";
}

// YAML's own rules would make 2e-5 a string and 010 octal.
std::optional<double> ParseNumber(const std::string& text) {
  double number = 0;
  if (!absl::SimpleAtod(absl::StrReplaceAll(text, {{"_", ""}}), &number) ||
      !std::isfinite(number)) {
    return std::nullopt;
  }
  return number;
}

bool IsRange(const Descriptor* type) { return type == v1::SweepSpec::Range::descriptor(); }

// A path's keys, and the field that it ends in, if there is one. A map's key may have dots.
std::pair<std::vector<std::string>, const FieldDescriptor*> Walk(const Descriptor& root,
                                                                 std::string_view path) {
  std::vector<std::string> keys;
  const FieldDescriptor* field = nullptr;
  for (const Descriptor* type = &root; true;
       type = field == nullptr ? nullptr : field->message_type()) {
    const bool in_map = field != nullptr && field->is_map();
    if (type != nullptr)
      field = in_map ? type->map_value() : type->FindFieldByName(path.substr(0, path.find('.')));
    const bool is_last =
        type == nullptr ||
        (in_map && (field->message_type() == nullptr || IsRange(field->message_type())));
    const size_t dot = is_last ? std::string_view::npos : path.find('.');
    keys.emplace_back(path.substr(0, dot));
    if (dot == std::string_view::npos) return {keys, type == nullptr ? nullptr : field};
    path.remove_prefix(dot + 1);
  }
}

// Null if there is none.
Message* FindEntry(const std::string& key, const FieldDescriptor& map, Message& message) {
  const Reflection& reflection = *message.GetReflection();
  for (int index = 0; index < reflection.FieldSize(message, &map); ++index) {
    Message* pair = reflection.MutableRepeatedMessage(&message, &map, index);
    if (pair->GetReflection()->GetString(*pair, map.message_type()->map_key()) == key) return pair;
  }
  return nullptr;
}

void EraseKey(const std::string& key, const FieldDescriptor& map, Message& message) {
  const Reflection& reflection = *message.GetReflection();
  for (int index = reflection.FieldSize(message, &map) - 1; index >= 0; --index) {
    const Message& pair = reflection.GetRepeatedMessage(message, &map, index);
    if (pair.GetReflection()->GetString(pair, map.message_type()->map_key()) != key) continue;
    reflection.SwapElements(&message, &map, index, reflection.FieldSize(message, &map) - 1);
    reflection.RemoveLast(&message, &map);
  }
}

// yaml-cpp takes a comma outside all brackets for an empty document, and never gets past it.
class StallDetector : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(last_start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "stray comma");
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {}
  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {}
  void OnMapEnd() override {}

 private:
  int last_start_ = -1;
};

std::vector<YAML::Node> LoadDocuments(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  for (StallDetector detector; parser.HandleNextDocument(detector);) {
  }
  return YAML::LoadAll(text);
}

// YAML allows a question mark within brackets, but most parsers, like this one, do not.
std::string WhyInvalid(const std::string& text, const YAML::Exception& error) {
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n');
  const std::string_view line =
      lines.at(std::clamp<ptrdiff_t>(error.mark.line, 0, std::ssize(lines) - 1));
  const bool asks = line.find('?', line.find_first_of("[{")) != std::string_view::npos;
  return absl::StrCat("not valid YAML: ", error.msg, ".",
                      asks ? " Within brackets, text with a question mark needs quotes." : "");
}

// Anything else in an override is text as typed, so a glob's * and a name's # or : mean themselves.
bool IsYaml(const std::string& value) {
  return value.empty() || value == "null" || value.find_first_of("[{\"'") == 0;
}

// The text that gives an override that value.
YAML::Node AsOverride(const YAML::Node& value) {
  if (value.IsScalar() && !IsYaml(value.Scalar())) return value;
  YAML::Emitter text;
  text.SetSeqFormat(YAML::Flow);
  text.SetMapFormat(YAML::Flow);
  text.SetNullFormat(YAML::LowerNull);
  if (value.IsScalar()) {
    text << YAML::DoubleQuoted << value.Scalar();
  } else {
    YAML::Node(value).SetStyle(YAML::EmitterStyle::Flow);
    text << YAML::Flow << value;
  }
  return YAML::Node(value.IsNull() ? "null" : text.c_str());
}

class Reader {
 public:
  Reader(const Descriptor& root, std::string name, Origins& origins, int64_t& bytes)
      : root_(root), name_(std::move(name)), origins_(origins), bytes_(bytes) {}

  // Reports all mistakes at once.
  absl::Status Read(const YAML::Node& node, Message& message) {
    Note(ReadMessage(node, "", message));
    return errors_.empty() ? absl::OkStatus() : Invalid(absl::StrJoin(errors_, "\n"));
  }

 private:
  void Note(const absl::Status& status) {
    if (!status.ok()) errors_.emplace_back(status.message());
  }

  bool GivesUp() const { return errors_.size() >= kMostErrors || bytes_ > 2 * kMaxSpecBytes; }

  absl::Status ReadMessage(const YAML::Node& node, const std::string& path, Message& message) {
    if (IsRange(message.GetDescriptor()) && !node.IsMap()) {
      return ReadField(node, path, *message.GetDescriptor()->FindFieldByName("values"), message);
    }
    if (!node.IsMap()) {
      return Error(node, path.empty() ? "The job" : path, " must be a set of `key: value` lines.");
    }
    std::set<std::string> seen;
    for (const auto& entry : node) {
      const std::string& key = entry.first.Scalar();
      const std::string field_path = Join(path, key);
      const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(key);
      if (field == nullptr) {
        Note(Error(entry.first, field_path, " is not a field. ", Advise(key, message)));
      } else if (!seen.insert(key).second) {
        Note(Error(entry.first, field_path, " is set twice."));
      } else {
        origins_[field_path] = Where(entry.first);
        Note(ReadField(entry.second, field_path, *field, message));
      }
      if (GivesUp()) break;
    }
    return absl::OkStatus();
  }

  std::string Where(const YAML::Node& node) const {
    return name_ == kOverride ? name_ : absl::StrCat(name_, ":", node.Mark().line + 1);
  }

  template <typename... Parts>
  absl::Status Error(const YAML::Node& node, const Parts&... parts) const {
    return Invalid(Where(node), ": ", parts...);
  }

  std::string Advise(const std::string& key, const Message& message) const {
    if (std::string advice = AdviceOnForeignName(key); !advice.empty()) return advice;
    std::vector<std::string> names;
    const Descriptor& type = *message.GetDescriptor();
    names.reserve(type.field_count());
    for (int i = 0; i < type.field_count(); ++i) names.emplace_back(type.field(i)->name());
    const std::string elsewhere = FindAnywhere(root_, key, "");
    return elsewhere.empty() ? Suggest(key, names) : absl::StrCat("Did you mean ", elsewhere, "?");
  }

  absl::Status ReadField(const YAML::Node& node, const std::string& path,
                         const FieldDescriptor& field, Message& message) {
    const Reflection& reflection = *message.GetReflection();
    // A section is merged into, so that an override keeps its neighbours.
    if (node.IsNull() || (field.is_repeated() && !field.is_map())) {
      reflection.ClearField(&message, &field);
    }
    if (node.IsNull()) return absl::OkStatus();
    if (field.is_map()) return ReadMap(node, path, field, message);
    if (field.message_type() != nullptr) {
      return ReadMessage(node, path, *reflection.MutableMessage(&message, &field));
    }
    if (path == "command" && node.IsScalar() &&
        node.Scalar().find_first_of(" \t\n") != std::string::npos) {
      return Error(
          node,
          "command must be a list, such as [python, train.py, --lr, 1e-4]: no shell splits "
          "it. For a shell, write [bash, -c, \"...\"].");
    }
    if (!field.is_repeated() || !node.IsSequence()) return ReadScalar(node, path, field, message);
    for (const YAML::Node& item : node) {
      RETURN_IF_ERROR(ReadScalar(IsRange(field.containing_type()) ? AsOverride(item) : item, path,
                                 field, message));
    }
    return absl::OkStatus();
  }

  absl::Status ReadMap(const YAML::Node& node, const std::string& path,
                       const FieldDescriptor& field, Message& message) {
    if (!node.IsMap()) return Error(node, path, " must be a set of `key: value` lines.");
    const Descriptor& pair = *field.message_type();
    std::set<std::string> seen;
    for (const auto& entry : node) {
      const std::string key_path = Join(path, entry.first.Scalar());
      if (!seen.insert(key_path).second) return Error(entry.first, key_path, " is set twice.");
      if (seen.size() > kMostEntries) {
        return Error(entry.first, path, " has more than the limit of ", kMostEntries, " entries.");
      }
      origins_[key_path] = Where(entry.first);
      if (name_ == kOverride && entry.second.IsNull()) {
        // Each removal reads the whole map.
        bytes_ += message.GetReflection()->FieldSize(message, &field) / 16;
        if (bytes_ > 2 * kMaxSpecBytes) return Error(entry.first, "it removes too many entries.");
        EraseKey(entry.first.Scalar(), field, message);
        continue;
      }
      const Descriptor* section = pair.map_value()->message_type();
      // A section is merged into here too.
      Message* target = section != nullptr && !IsRange(section) && name_ == kOverride
                            ? FindEntry(entry.first.Scalar(), field, message)
                            : nullptr;
      if (target == nullptr) target = message.GetReflection()->AddMessage(&message, &field);
      RETURN_IF_ERROR(ReadScalar(entry.first, path, *pair.map_key(), *target));
      Note(section == nullptr ? ReadScalar(entry.second, key_path, *pair.map_value(), *target)
                              : ReadField(entry.second, key_path, *pair.map_value(), *target));
      if (GivesUp()) break;
    }
    return absl::OkStatus();
  }

  absl::Status ReadScalar(const YAML::Node& node, const std::string& path,
                          const FieldDescriptor& field, Message& message) {
    if (!node.IsScalar()) {
      const bool text = field.cpp_type() == FieldDescriptor::CPPTYPE_STRING;
      return Error(node, path, " must be a single value.", text ? " If it is text, quote it." : "");
    }
    const std::string& text = node.Scalar();
    bytes_ += std::ssize(text) + 1;
    if (bytes_ > 2 * kMaxSpecBytes) {
      return Error(node, "the spec is larger than the limit of ", FormatBytes(kMaxSpecBytes), ".");
    }
    if (text.find('\0') != std::string::npos) return Error(node, path, " holds a NUL character.");
    if (AsUtf8(text) != text) {
      return Error(node, path, " is not UTF-8 text. Save the file as UTF-8.");
    }
    const auto wrong = [&](std::string_view wanted) {
      return Error(node, path, " is \"", text, "\"; it must be ", wanted, ".");
    };
    const auto store = [&](auto set, auto add, const auto& value) {
      (message.GetReflection()->*(field.is_repeated() ? add : set))(&message, &field, value);
      return absl::OkStatus();
    };
    if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      using Setter = void (Reflection::*)(Message*, const FieldDescriptor*, std::string) const;
      return store(static_cast<Setter>(&Reflection::SetString),
                   static_cast<Setter>(&Reflection::AddString), text);
    }
    if (field.cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
      bool flag = false;
      if (!YAML::convert<bool>::decode(node, flag)) return wrong("true or false");
      return store(&Reflection::SetBool, &Reflection::AddBool, flag);
    }
    const std::optional<double> number = ParseNumber(text);
    if (field.cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
      if (!number) return wrong("a number such as 0.5 or 2e-5");
      return store(&Reflection::SetDouble, &Reflection::AddDouble, *number);
    }
    // In much of the world 1.000 is a thousand.
    static const std::regex kGrouped(R"(\d{1,3}\.\d{3})");
    if (!number || std::trunc(*number) != *number || std::regex_match(text, kGrouped) ||
        std::abs(*number) > std::numeric_limits<int32_t>::max()) {
      return wrong("a whole number below 2^31, with no separators");
    }
    return store(&Reflection::SetInt32, &Reflection::AddInt32, static_cast<int32_t>(*number));
  }

  const Descriptor& root_;
  std::string name_;
  Origins& origins_;
  int64_t& bytes_;
  std::vector<std::string> errors_;
};

// Clears the fields that cannot stand beside those which an override has just set.
void ClearRivals(const Origins& just_set, v1::JobSpec& spec) {
  const auto replaces = [&](const std::string& path, bool is_set, const std::string& rival) {
    return is_set && just_set.contains(path) && !just_set.contains(rival);
  };
  const auto either = [&](auto* section, const std::string& name, const std::string& a,
                          const std::string& b) {
    const Reflection& reflection = *section->GetReflection();
    for (const auto& [ours, theirs] : {std::pair(a, b), std::pair(b, a)}) {
      const FieldDescriptor* field = section->GetDescriptor()->FindFieldByName(ours);
      const bool is_set = field->is_repeated() ? reflection.FieldSize(*section, field) > 0
                                               : reflection.HasField(*section, field);
      if (replaces(Join(name, ours), is_set, Join(name, theirs))) {
        reflection.ClearField(section, section->GetDescriptor()->FindFieldByName(theirs));
      }
    }
  };
  if (spec.has_training()) either(spec.mutable_training(), "training", "steps", "epochs");
  if (spec.has_model()) either(spec.mutable_model(), "model", "path", "job");
  if (spec.has_data()) {
    either(spec.mutable_data(), "data", "validation", "validation_fraction");
    either(spec.mutable_data(), "data", "train", "dataset");
  }
  if (!spec.has_optimizer()) return;
  v1::OptimizerSpec& optimizer = *spec.mutable_optimizer();
  either(&optimizer, "optimizer", "warmup_steps", "warmup_ratio");
  if (replaces("optimizer.schedule", optimizer.schedule() != "warmup_stable_decay",
               "optimizer.decay_steps")) {
    optimizer.clear_decay_steps();
  }
  if (replaces("optimizer.schedule", optimizer.schedule() != "cosine_with_restarts",
               "optimizer.cycles")) {
    optimizer.clear_cycles();
  }
}

}  // namespace

bool IsWholeNumberField(const Descriptor& type, const std::string& path) {
  const FieldDescriptor* field = Walk(type, path).second;
  return field != nullptr && field->cpp_type() == FieldDescriptor::CPPTYPE_INT32;
}

absl::Status SpecReader::ReadFile(const std::string& text, const std::string& name) {
  if (std::ssize(text) > kMaxSpecBytes) {
    return Invalid(name, " is larger than the limit of ", FormatBytes(kMaxSpecBytes), ".");
  }
  ASSIGN_OR_RETURN(const std::string clean, CleanYamlText(text, name));
  try {
    std::vector<YAML::Node> documents = LoadDocuments(clean);
    std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
    if (documents.empty()) return Invalid(name, " is empty.");
    if (documents.size() > 1) return Invalid(name, " holds several YAML documents; a job is one.");
    return Reader(*spec_.GetDescriptor(), name, origins_, bytes_).Read(documents[0], spec_);
  } catch (const YAML::DeepRecursion&) {
    return Invalid(name, " is nested too deeply to be a job.");
  } catch (const YAML::Exception& error) {
    return Invalid(name, ":", error.mark.line + 1, ": ", WhyInvalid(clean, error));
  }
}

absl::Status SpecReader::Override(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    return Invalid(kOverride, " ", assignment, ": write it as path.to.field=VALUE.");
  }
  const std::string value = assignment.substr(equals + 1);
  const std::vector<std::string> keys =
      Walk(*spec_.GetDescriptor(), std::string_view(assignment).substr(0, equals)).first;
  try {
    YAML::Node node = IsYaml(value) ? YAML::Load(value) : YAML::Node(value);
    for (const std::string& key : keys | std::views::reverse) {
      YAML::Node outer;
      outer[key] = node;
      node.reset(outer);
    }
    Origins just_set;
    RETURN_IF_ERROR(Reader(*spec_.GetDescriptor(), kOverride, just_set, bytes_).Read(node, spec_));
    ClearRivals(just_set, spec_);
    for (const auto& [path, origin] : just_set) origins_[path] = origin;
    return absl::OkStatus();
  } catch (const YAML::Exception& error) {
    return Invalid(kOverride, " ", assignment, ": ", WhyInvalid(value, error));
  }
}

}  // namespace ballast
