// The commands for operators that change something: nodes, backups, tokens, deletion.
#include <unistd.h>

#include <iostream>

#include "absl/strings/ascii.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/records.h"

namespace ballast {
namespace {

using Stub = Client::Stub;

absl::Status ConfirmDeletion(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
  if (!IsStopped(job.state())) return absl::OkStatus();  // The server will say why not.
  ASSIGN_OR_RETURN(const auto checkpoints, FetchCheckpoints(client, job.id()));
  WriteLine(stderr,
            absl::StrCat("This deletes ", job.folder(), ", with ",
                         Count(std::ssize(checkpoints), "checkpoint"), " (",
                         FormatBytes(job.stored_bytes()), ") and all other files of \"", job.name(),
                         "\"", arguments.files_only ? "." : ", and its history."));
  std::fputs("Delete? [y/N] ", stderr);
  std::string answer;
  std::getline(std::cin, answer);
  answer = absl::AsciiStrToLower(absl::StripAsciiWhitespace(answer));
  return answer == "y" || answer == "yes" ? absl::OkStatus()
                                          : absl::AbortedError("Nothing was deleted.");
}

}  // namespace

absl::Status DrainNode(Client& client, const Arguments& arguments) {
  v1::DrainNodeRequest request;
  request.set_name(arguments.node);
  request.set_now(arguments.now);
  ASSIGN_OR_RETURN(const v1::Node node, client.Call(&Stub::DrainNode, request));
  const int used = node.used_cpu_slots() + node.used_gpus();
  Print(node.name(), " takes no new work. ",
        used == 0
            ? "Nothing runs there."
            : absl::StrCat("The jobs on ", Count(used, "slot"), " of it ",
                           arguments.now ? "are saving, and will move." : "go on to their ends."));
  return absl::OkStatus();
}

absl::Status UndrainNode(Client& client, const Arguments& arguments) {
  v1::UndrainNodeRequest request;
  request.set_name(arguments.node);
  ASSIGN_OR_RETURN(const v1::Node node, client.Call(&Stub::UndrainNode, request));
  Print(node.name(), " is ", v1::Node::State_Name(node.state()), ".");
  return absl::OkStatus();
}

absl::Status ForgetNode(Client& client, const Arguments& arguments) {
  v1::ForgetNodeRequest request;
  request.set_name(arguments.node);
  RETURN_IF_ERROR(client.Call(&Stub::ForgetNode, request).status());
  Print("Forgot ", arguments.node, ".");
  return absl::OkStatus();
}

absl::Status BackUp(Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(client.Backup(arguments.file));
  Print("Wrote ", arguments.file,
        ". It holds the history and the tokens' hashes, not the checkpoints.");
  return absl::OkStatus();
}

absl::Status DeleteJob(Client& client, const Arguments& arguments) {
  if (!arguments.yes && isatty(STDIN_FILENO) != 0) {
    RETURN_IF_ERROR(ConfirmDeletion(client, arguments));
  }
  v1::DeleteJobRequest request;
  request.set_id(arguments.id);
  request.set_files_only(arguments.files_only);
  RETURN_IF_ERROR(client.Call(&Stub::DeleteJob, request).status());
  Print("Deleted ", arguments.files_only ? "the checkpoints and logs of " : "", arguments.id, ".");
  return absl::OkStatus();
}

absl::Status CreateToken(Client& client, const Arguments& arguments) {
  v1::CreateTokenRequest request;
  v1::Token& token = *request.mutable_token();
  token.set_user(AsUtf8(arguments.user));
  v1::Token::Role role = v1::Token::ROLE_UNSPECIFIED;
  std::ignore = v1::Token::Role_Parse(absl::AsciiStrToUpper(arguments.role), &role);
  token.set_role(role);
  if (arguments.max_priority) token.set_max_priority(*arguments.max_priority);
  if (arguments.max_slots) token.set_max_slots(*arguments.max_slots);
  ASSIGN_OR_RETURN(const v1::CreateTokenResponse made, client.Call(&Stub::CreateToken, request));
  Print(arguments.json ? ToJson(made) : made.secret());
  WriteLine(stderr,
            absl::StrCat("Made ", made.token().id(), ". Its secret cannot be shown again."));
  return absl::OkStatus();
}

absl::Status RevokeToken(Client& client, const Arguments& arguments) {
  v1::RevokeTokenRequest request;
  request.set_id(arguments.id);
  ASSIGN_OR_RETURN(const v1::Token token, client.Call(&Stub::RevokeToken, request));
  Print("Revoked ", token.id(), ", of ", token.user(), ".");
  return absl::OkStatus();
}

}  // namespace ballast
