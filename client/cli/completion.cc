#include "client/cli/completion.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "client/cli/output.h"

namespace ballast {
namespace {

using Connect = std::function<std::optional<Client>()>;

// Prints the choices that begin with what was typed.
struct Offer {
  // Such as "--dtype=", when the value shares a word with its flag.
  std::string flag;
  std::string typed;

  void operator()(std::string_view choice, std::string_view description = "") const {
    if (!choice.starts_with(typed)) return;
    Print(flag, choice, description.empty() ? "" : "\t",
          description.substr(0, description.find('\n')));
  }
};

void OfferFields(const google::protobuf::Descriptor& type, const std::string& path,
                 const Offer& offer) {
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *type.field(i);
    if (field.message_type() == nullptr || field.is_map()) {
      offer(absl::StrCat(path, field.name(), "="));
    } else {
      OfferFields(*field.message_type(), absl::StrCat(path, field.name(), "."), offer);
    }
  }
}

void OfferEnum(const google::protobuf::EnumDescriptor& type, const Offer& offer) {
  // The first means unspecified.
  for (int i = 1; i < type.value_count(); ++i) offer(absl::AsciiStrToLower(type.value(i)->name()));
}

void OfferJobs(Client& client, const Offer& offer) {
  const auto page = client.Call(&Client::Stub::ListJobs, {}).value_or(v1::ListJobsResponse());
  for (const v1::Job& job : page.jobs()) {
    offer(job.id(), absl::StrCat(v1::Job::State_Name(job.state()), " ", job.name()));
  }
}

void OfferNodes(Client& client, const Offer& offer) {
  const auto page = client.Call(&Client::Stub::ListNodes, {}).value_or(v1::ListNodesResponse());
  for (const v1::Node& node : page.nodes()) offer(node.name(), v1::Node::State_Name(node.state()));
}

bool OfferValues(const CLI::Option& option, const Connect& connect, const Offer& offer) {
  const std::string name = option.get_name();
  // As --help shows it, such as "FILE" or "TEXT:{fp32,bf16,fp16}".
  const std::string type = option.get_type_name();
  if (name == "FILE" || name == "DIR" || type == "FILE" || type == "DIR") return false;
  if (const size_t brace = type.find('{'); brace != std::string::npos) {
    const std::string choices = type.substr(brace + 1, type.find('}') - brace - 1);
    for (const std::string_view choice : absl::StrSplit(choices, ',')) offer(choice);
  }
  if (name == "--set") OfferFields(*v1::JobSpec::descriptor(), "", offer);
  if (name == "--state") OfferEnum(*v1::Job::State_descriptor(), offer);
  if (name == "--cause") OfferEnum(*v1::Attempt::Cause_descriptor(), offer);
  if (type == "JOB" || name == "NODE") {
    // One quick try comes first, since a call would wait for a server that is away.
    if (std::optional<Client> client = connect(); client && client->Probe().ok()) {
      (type == "JOB" ? OfferJobs : OfferNodes)(*client, offer);
    }
  }
  return true;
}

// A command also takes the flags of those above it.
const CLI::Option* FindFlag(const CLI::App* command, const std::string& name) {
  for (; command != nullptr; command = command->get_parent()) {
    if (const CLI::Option* option = command->get_option_no_throw(name)) return option;
  }
  return nullptr;
}

void OfferFlags(const CLI::App* command, const Offer& offer) {
  for (const CLI::App* owner = command; owner != nullptr; owner = owner->get_parent()) {
    for (const CLI::Option* option : owner->get_options()) {
      for (const std::string& name : option->get_lnames()) {
        if (FindFlag(command, "--" + name) == option) offer("--" + name, option->get_description());
      }
    }
  }
}

}  // namespace

const std::map<std::string, std::string_view>& CompletionScripts() {
  static const std::map<std::string, std::string_view> kScripts = {
#include "shells.inc"
  };
  return kScripts;
}

bool Complete(const CLI::App& app, std::span<const std::string> words, const Connect& connect) {
  const CLI::App* command = &app;
  const CLI::Option* awaits_value = nullptr;
  size_t positionals_given = 0;
  for (const std::string& word : words.first(words.size() - 1)) {
    if (std::exchange(awaits_value, nullptr) != nullptr) continue;
    if (word.starts_with('-')) {
      const CLI::Option* flag = FindFlag(command, word);
      if (flag != nullptr && flag->get_expected_min() > 0) awaits_value = flag;
    } else if (const CLI::App* below = command->get_subcommand_no_throw(word)) {
      command = below;
    } else {
      ++positionals_given;
    }
  }

  const std::string& word = words.back();
  const Offer offer{.flag = "", .typed = word};
  if (awaits_value != nullptr) return OfferValues(*awaits_value, connect, offer);
  if (const size_t equals = word.find('='); word.starts_with("--") && equals != std::string::npos) {
    const CLI::Option* flag = FindFlag(command, word.substr(0, equals));
    return flag == nullptr ||
           OfferValues(*flag, connect,
                       {.flag = word.substr(0, equals + 1), .typed = word.substr(equals + 1)});
  }
  const auto positionals =
      command->get_options([](const CLI::Option* option) { return option->get_positional(); });
  const auto commands = command->get_subcommands({});
  // The last may take any number of words.
  if (!positionals.empty() && positionals.back()->get_items_expected_max() > 1)
    positionals_given = std::min(positionals_given, positionals.size() - 1);
  if (word.starts_with('-') || (commands.empty() && positionals_given >= positionals.size())) {
    OfferFlags(command, offer);
    return true;
  }
  for (const CLI::App* below : commands) offer(below->get_name(), below->get_description());
  return !commands.empty() || OfferValues(*positionals[positionals_given], connect, offer);
}

}  // namespace ballast
